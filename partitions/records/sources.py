"""Forgetting sources, after which their names start afresh."""

from quorumlog.partitions.replica.proposals import no_leader
from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.protocol.replies import Failure, Forgotten, Respond

from .machine import RecordMachine
from .state import forget_batch


def forget_sources(replica: Replica[RecordMachine], names: list[str], respond: Respond) -> None:
    """Only names that the partition has are logged, so asking again and again takes no space."""

    def confirmed(current: bool) -> None:
        known = [name for name in dict.fromkeys(names) if name in replica.machine.state.sources]
        if not current:
            respond(no_leader(replica.label))
        elif not known:
            respond(Forgotten([]))
        else:
            replica.propose(
                Proposal(
                    forget_batch(known),
                    lambda reply: respond(reply if isinstance(reply, Failure) else Forgotten(known)),
                    internal=True,
                )
            )

    replica.confirm(confirmed)
