"""Forgetting sources, after which their names start afresh."""

from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.protocol.replies import Failure, Forgotten, Respond

from .replica import RecordReplica
from .state import forget_batch


def forget_sources(partition: RecordReplica, names: list[str], respond: Respond) -> None:
    """Only names that the partition has are logged, so asking again and again takes no space."""

    def confirmed(current: bool) -> None:
        known = [name for name in dict.fromkeys(names) if name in partition.machine.state.sources]
        if not current:
            respond(no_leader(partition.label))
        elif not known:
            respond(Forgotten([]))
        else:
            partition.propose(
                Proposal(
                    forget_batch(known),
                    lambda reply: respond(reply if isinstance(reply, Failure) else Forgotten(known)),
                    internal=True,
                )
            )

    partition.confirm(confirmed)
