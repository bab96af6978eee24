"""Which segments a leader should drop. Age goes by append time, never by the timestamps that producers give."""

from collections.abc import Sequence
from itertools import pairwise

from ...protocol.cluster import TopicSettings
from ...protocol.limits import MIN_SEGMENT_BYTES
from ..journal.journal import SegmentSummary
from .state import Trim


def max_segment_bytes(settings: TopicSettings) -> int:
    """Only whole segments go, so they are kept small beside what is to be retained."""
    if settings.retention_bytes is None:
        return settings.segment_bytes
    return min(settings.segment_bytes, max(settings.retention_bytes // 4, MIN_SEGMENT_BYTES))


def due_trim(segments: Sequence[SegmentSummary], settings: TopicSettings, now_ms: int) -> Trim | None:
    """The newest segment always stays. Retention by size leaves at least that many bytes."""
    kept_bytes = sum(segment.size_bytes for segment in segments)
    trim = None
    for segment, following in pairwise(segments):
        kept_bytes -= segment.size_bytes
        surplus = settings.retention_bytes is not None and kept_bytes >= settings.retention_bytes
        expired = settings.retention_ms is not None and now_ms - (segment.last_append_ms or 0) >= settings.retention_ms
        if not surplus and not expired:
            break
        trim = Trim(following.first_index, segment.end_position)
    return trim


def must_roll(segments: Sequence[SegmentSummary], settings: TopicSettings, now_ms: int, start_position: int) -> bool:
    """A quiet partition never fills its segment, whose records would then never expire."""
    newest = segments[-1]
    first_position = segments[-2].end_position if len(segments) > 1 else start_position
    if settings.retention_ms is None or newest.first_append_ms is None or newest.end_position <= first_position:
        return False
    return now_ms - newest.first_append_ms >= settings.retention_ms // 2
