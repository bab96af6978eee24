"""A forced recovery may lose a partition's last records, and new records then get their positions.

So each one begins a new epoch, and the partition remembers where. A position together with the epoch in which it was
reached always names the same place. A partition that has never been recovered by force is in epoch 0.
"""

from msgspec import Struct

from .limits import Count


class Cut(Struct, frozen=True, array_like=True):
    """An epoch began when the log ended at `position`. `epoch` is that time in milliseconds, so it is unique."""

    epoch: Count
    position: Count


Cuts = tuple[Cut, ...]  # the oldest first


def current_epoch(cuts: Cuts) -> int:
    return cuts[-1].epoch if cuts else 0


def epoch_at(cuts: Cuts, position: int) -> int:
    """The epoch in which the record at this position was written, or will be."""
    return next((cut.epoch for cut in reversed(cuts) if cut.position <= position), 0)


def has_epoch(cuts: Cuts, epoch: int) -> bool:
    return not epoch or any(cut.epoch == epoch for cut in cuts)


def resume_at(cuts: Cuts, position: int, epoch: int) -> int:
    """Where a reader that reached `position` in `epoch` must go on, so as to skip no record.

    An epoch that the partition does not know was itself lost, and nothing says how much the two logs have in common.
    """
    if not has_epoch(cuts, epoch):
        return 0
    return min([position, *(cut.position for cut in cuts if cut.epoch > epoch)])


def incarnation(topic_id: str, epoch: int) -> str:
    """The value of `Record.incarnation` for this topic and epoch."""
    return f"{topic_id}-{epoch}" if epoch else topic_id


def split_incarnation(text: str) -> tuple[str, int]:
    topic_id, _, epoch = text.partition("-")
    return topic_id, int(epoch or 0)
