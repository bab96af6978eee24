"""Makes a replica into a topic's partition, by giving it a part for each thing that such a partition does."""

from quorumlog.partitions.replica.replica import Replica
from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.protocol.replies import Respond
from quorumlog.protocol.requests import Append

from .cutting import Cutter
from .indexer import Indexer
from .key_audit import KeyAuditor
from .key_backpressure import KeyBackpressure
from .keys import KeyedAppends, KeyedReads, UnindexedReads
from .machine import RecordMachine
from .reads import RecordReads
from .thinning import Thinner
from .trimmer import ConfirmSettings, Trimmer
from .write_guard import WriteGuard


class RecordService:
    """The parts of one running replica. A new feature is a new part, made here.

    Hooks run in the order in which the parts are made. After a commit the index starts to catch up, then waiting
    fetches are answered, and then retention is checked.
    """

    def __init__(self, replica: Replica[RecordMachine], confirm_settings: ConfirmSettings) -> None:
        self.replica = replica
        self.indexer = indexer = Indexer(replica) if replica.machine.index_keys else None
        self.key_auditor = KeyAuditor(replica, indexer) if indexer else None
        self.appends = (
            KeyBackpressure(replica, indexer, KeyedAppends(replica, indexer).append)
            if indexer
            else PlainAppends(replica)
        )
        by_key = KeyedReads(replica, indexer) if indexer else UnindexedReads(replica.machine.topic)
        self.reads = RecordReads(replica, by_key)
        self.trimmer = Trimmer(replica, confirm_settings)
        Cutter(replica)  # these two act only through their hooks
        Thinner(replica)
        self.write_guard = WriteGuard(replica)


class PlainAppends:
    def __init__(self, replica: Replica[RecordMachine]) -> None:
        self._replica = replica

    def append(self, request: Append, respond: Respond) -> None:
        """`Proposals.acknowledge_committed` calls `respond` once a majority of replicas have the batch on disk."""
        self._replica.propose(Proposal(request.batch, respond, request.age_ms))
