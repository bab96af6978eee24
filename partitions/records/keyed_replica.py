"""A replica of a topic that indexes its keys: each key is a stream with a version. Other topics pay nothing for it."""

from collections import deque
from collections.abc import Callable
from functools import partial

from quorumlog.partitions.raft.settings import RaftSettings
from quorumlog.partitions.replica.host import Host
from quorumlog.partitions.replica.proposals import MAX_WAITING_BYTES, no_leader, too_busy
from quorumlog.partitions.replica.replica import OpenedReplica
from quorumlog.partitions.storage.key_index import KeyIndex
from quorumlog.protocol.batch import Envelope, options_of
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.limits import MAX_FETCH_BYTES, MIB
from quorumlog.protocol.replies import Code, Failure, Fetched, Respond, Span
from quorumlog.protocol.requests import Append, Fetch

from .committed import Committed
from .indexer import Indexer
from .key_audit import KeyAudit
from .machine import RecordMachine
from .replica import ConfirmSettings, RecordReplica
from .versions import IndexedProposal

MAX_FETCH_RECORDS = 4096
_MAX_READ_BYTES = 16 * MIB  # of other keys' records that one fetch goes through

_Held = list[tuple[IndexedProposal, bytes | None]]  # each with the key in its condition


class KeyedReplica(RecordReplica):
    def __init__(
        self,
        host: Host,
        opened: OpenedReplica[RecordMachine],
        settings: RaftSettings,
        on_change: Callable[[], None],
        confirm_settings: ConfirmSettings,
    ) -> None:
        super().__init__(host, opened, settings, on_change, confirm_settings)
        self._indexer = Indexer(self)
        self._groups: deque[_Held] = deque()  # the first is being looked up, and the second waits for that
        self._held_bytes = 0
        self.verification: KeyAudit | None = None  # the latest for `cluster verify`
        self.post(self._indexer.advance)

    def append(self, request: Append, respond: Respond) -> None:
        """A version must be looked up first. Appends that come meanwhile wait behind it, to keep producers' order."""
        proposal = IndexedProposal(request.batch, respond, request.age_ms, False, self._indexer.end_position)
        key = _conditional_key(request.batch)
        if not self.raft.leading:
            respond(no_leader(self.label))
        elif key is None and not self._groups:
            self.propose(proposal)
        elif self._held_bytes >= MAX_WAITING_BYTES:
            respond(too_busy(self.label))
        else:
            self._held_bytes += len(proposal.batch)
            if len(self._groups) == 2:
                self._groups[1].append((proposal, key))
            else:
                self._groups.append([(proposal, key)])
                if len(self._groups) == 1:
                    self._look_up()

    def new_audit(self) -> KeyAudit:
        return KeyAudit(self, self._indexer)

    def changed(self) -> None:
        self._indexer.advance()
        super().changed()

    async def wind_down(self) -> None:
        await super().wind_down()
        await self._indexer.close()

    def _look_up(self) -> None:
        keys = [key for _, key in self._groups[0]]

        def question(index: KeyIndex) -> tuple[int, list[int]]:
            return index.end_position, [0 if key is None else index.version(key) for key in keys]

        self._indexer.ask(question, self._looked_up)

    def _looked_up(self, answer: tuple[int, list[int]] | None) -> None:
        group = self._groups.popleft()
        # The leader gives a condition a passing refusal if the index is not where it expects.
        indexed_position, versions = answer or (-1, [0] * len(group))
        for (proposal, _), version in zip(group, versions, strict=True):
            proposal.indexed_position, proposal.indexed_version = indexed_position, version
            self._held_bytes -= len(proposal.batch)
            self.propose(proposal)
        if self._groups:
            self._look_up()

    def _seek_key(self, key: bytes, last: int, span: Span, respond: Respond) -> None:
        def question(index: KeyIndex) -> Span | None:
            return (
                Span(span.start, span.end, index.first_of_last(key, span.end, last))
                if index.end_position >= span.end
                else None
            )

        self._indexer.ask(question, lambda found: respond(found or self._catching_up()))

    def _read_key(self, key: bytes, request: Fetch, respond: Respond) -> None:
        span = self._fetched([])

        def question(index: KeyIndex) -> tuple[list[int], int]:
            end = min(span.end, index.end_position)
            return index.positions(key, request.position, end, MAX_FETCH_RECORDS + 1), end

        def pick(committed: Committed, positions: list[int], end: int) -> Fetched | Failure:
            max_bytes = min(request.max_bytes, MAX_FETCH_BYTES)
            batches, count = committed.pick(positions[:MAX_FETCH_RECORDS], max_bytes, _MAX_READ_BYTES)
            searched_to = positions[count] if count < len(positions) else end
            return (
                Fetched(batches, span.start, span.end, searched_to)
                if searched_to > request.position
                else self._catching_up()
            )

        def answer(found: tuple[list[int], int] | None) -> None:
            if found is None:
                respond(self._catching_up())
            else:
                self._in_job(partial(pick, Committed(self.journal, self.raft.log), *found), respond, respond)

        self._indexer.ask(question, answer)

    def _catching_up(self) -> Failure:
        return Failure(Code.NOT_LEADER, f"broker {self.me.broker} is bringing its index of {self.label} up to date")


def _conditional_key(batch: bytes) -> bytes | None:
    try:
        return options_of(Envelope.of(batch), batch).key
    except Rejected:  # as the leader will find for itself
        return None
