"""A running replica of a topic's partition: appends, reads and retention."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from outcome import Outcome

from quorumlog.partitions.raft.entries import ApplicationEntry, Member
from quorumlog.partitions.raft.messages import Message
from quorumlog.partitions.raft.settings import RaftSettings
from quorumlog.partitions.replica.host import Host
from quorumlog.partitions.replica.proposals import no_leader, once_current
from quorumlog.partitions.replica.replica import OpenedReplica, Replica
from quorumlog.partitions.replica.request_errors import failure_of
from quorumlog.partitions.replica.state_machine import Proposal
from quorumlog.partitions.storage.errors import StorageError, Unreadable
from quorumlog.partitions.storage.journal import SegmentSummary
from quorumlog.protocol.cluster import TopicSettings, not_indexed
from quorumlog.protocol.features import Feature
from quorumlog.protocol.limits import KIB, MAX_FETCH_BYTES
from quorumlog.protocol.replies import Abandon, Code, Failure, Fetched, Reply, Respond, Span
from quorumlog.protocol.requests import Append, Consistency, Fetch, Positions

from .committed import Committed, batches_of
from .cutting import Cutter, find_cut
from .machine import RecordMachine, deleted
from .restoring import RestoreProposal
from .retention import Now, Surplus, due_cut, due_trim, max_segment_bytes, must_roll
from .room import Room
from .state import Trim, seal_batch, trim_batch
from .transcoding import answer_natively

T = TypeVar("T")

MAX_PUSH_BYTES = 64 * KIB

# Calls back with a topic's settings as a quorum of the catalog has them now, or with None if that cannot be learnt.
ConfirmSettings = Callable[[str, Callable[[TopicSettings | None], None]], None]

logger = logging.getLogger(__name__)


class RecordReplica(Replica[RecordMachine]):
    def __init__(
        self,
        host: Host,
        opened: OpenedReplica[RecordMachine],
        settings: RaftSettings,
        on_change: Callable[[], None],
        confirm_settings: ConfirmSettings,
    ) -> None:
        super().__init__(host, opened, settings, on_change)
        self.served_bytes = 0
        self._confirm_settings = confirm_settings
        self._topic_settings = TopicSettings()
        self._standing: dict[Respond, Fetch] = {}
        self._housekeeping = False  # a trim or a seal is under way
        self._checked_segments = 0
        self._append_refusal: str | None = None
        self._cutter = Cutter(self)
        self._searched: object = None  # the segment that had no place to cut, and the settings at the time
        self._room = Room(host, self.label, self.me, self.raft.log)

    @property
    def start_position(self) -> int:
        return self.machine.state.start.position

    @property
    def has_retention(self) -> bool:
        return bool(self._topic_settings.retention_ms or self._topic_settings.retention_bytes)

    def propose(self, proposal: Proposal) -> None:
        if self._proposals is None or proposal.internal:
            super().propose(proposal)
        elif self._append_refusal and not isinstance(proposal, RestoreProposal):
            proposal.respond(Failure(Code.UNAVAILABLE, self._append_refusal))
        elif refusal := self._room.refusal(len(proposal.batch)):
            proposal.respond(refusal)
        else:
            super().propose(proposal)

    def refuse_appends(self, why: str | None) -> None:
        """Until it is called with None. Meanwhile another replica leads, if any can."""
        self._append_refusal = why
        self.set_impaired("appends", why is not None)

    def receive(self, sender: Member, message: Message) -> None:
        if self._room.admits(message):
            super().receive(sender, message)

    def configure(self, settings: TopicSettings) -> None:
        self._topic_settings = settings
        self.max_segment_bytes = max_segment_bytes(settings)

    def append(self, request: Append, respond: Respond) -> None:
        self.propose(Proposal(request.batch, respond, request.age_ms))

    def positions(self, request: Positions, respond: Respond) -> None:
        self._when_current(request.consistency, partial(self._seek, request, respond), respond)

    def fetch(self, request: Fetch, respond: Respond) -> Abandon | None:
        """Committed records never change, so any replica that has them may serve them."""
        if not request.as_stored:
            respond = partial(answer_natively, self.host.disk, request, respond)
        if request.wait:
            if (reply := self._push(request)) is None:
                self._standing[respond] = request
                return partial(self._standing.pop, respond, None)
            respond(reply)
        elif request.position < self.machine.state.end_position:
            self._read(request, respond)
        else:
            self._when_current(request.consistency, partial(self._read, request, respond), respond)
        return None

    def seal(self) -> None:
        """If this replica leads, end the log for good."""
        self._keep_house(seal_batch())

    def enforce_retention(self) -> None:
        settings, log, start = self._topic_settings, self.raft.log, self.machine.state.start
        self._checked_segments = len(self.journal.segments)
        leader = self.raft.leading
        if not self.has_retention or not (leader and leader.established):
            return
        # Any other segment may be a stale tail that is about to be cut, or one that is about to be dropped.
        first_index, last_index = max(start.index, log.start_index + 1), min(log.commit_index, log.durable_index)
        segments = [segment for segment in self.journal.segments if first_index <= segment.first_index <= last_index]
        if not segments or self._housekeeping:
            return
        now = Now(self.host.dates.earliest_ms(log.configuration), self.host.dates.latest_ms(log.configuration))
        may_cut = Feature.CUT_SEGMENTS in self.host.features and self._searched != (segments[0], settings)
        surplus = due_cut(segments, settings, now) if may_cut else None
        if trim := due_trim(segments, settings, now):
            self._trim(trim, settings, now)
        elif surplus and len(segments) > 1:
            self._cut(segments, surplus, settings, now)
        elif segments[-1] == self.journal.segments[-1] and (
            surplus or must_roll(segments, settings, now, start.position)
        ):
            self.roll()

    def changed(self) -> None:
        for respond, request in list(self._standing.items()):
            if (reply := self._push(request)) is not None and respond in self._standing:
                del self._standing[respond]
                respond(reply)
        if len(self.journal.segments) != self._checked_segments:
            self.enforce_retention()
        super().changed()

    def _must_compact(self) -> bool:
        return super()._must_compact() and self._cutter.ready(self.machine.first_kept_index)

    def _cut(self, segments: list[SegmentSummary], surplus: Surplus, settings: TopicSettings, now: Now) -> None:
        def found(trim: Trim | None) -> None:
            self._housekeeping = False
            if trim:
                self._trim(trim, settings, now)
            else:
                self._searched = segments[0], settings

        self._housekeeping = True
        job = partial(find_cut, self.journal, segments[0], segments[1].first_index, surplus)
        self._in_job(job, found, lambda _: found(None))

    def _trim(self, trim: Trim, settings: TopicSettings, now: Now) -> None:
        """A trim cannot be taken back, so the settings and the date are checked again with the catalog's majority.

        While out of touch, this broker may have missed a change of the retention, and had only its own clock to go by.
        """

        def confirmed(current: TopicSettings | None) -> None:
            self._housekeeping = False
            if current == settings and self.host.dates.earliest_ms(self.raft.log.configuration) >= now.earliest_ms:
                self._keep_house(trim_batch(trim))

        self._housekeeping = True
        self._confirm_settings(self.id.topic_id, confirmed)

    def _keep_house(self, batch: bytes) -> None:
        if not self._housekeeping:
            self._housekeeping = True
            self.propose(Proposal(batch, self._kept_house, internal=True))

    def _kept_house(self, _: Reply) -> None:
        self._housekeeping = False

    def _when_current(self, consistency: Consistency, then: Callable[[], None], respond: Respond) -> None:
        confirmed = once_current(then, respond, self.label)
        if consistency is Consistency.LOCAL:
            confirmed(True)
        else:
            self.confirm(confirmed, lease=consistency is Consistency.LEASE)

    def _seek(self, request: Positions, respond: Respond) -> None:
        state = self.machine.state
        span = Span(state.start.position, state.end_position)

        def found(position: int | None) -> None:
            respond(Span(span.start, span.end, span.end if position is None else position))

        if state.sealed:
            respond(deleted(self.machine.topic))
        elif request.time_ms is not None:
            committed, respond = Committed(self.journal, self.raft.log), self._impatient(respond)
            self._in_job(partial(committed.find_time, request.time_ms, state.start.index), found, respond)
        elif request.key is not None:
            self._seek_key(request.key, request.last, span, self._impatient(respond))
        else:
            respond(span)

    def _seek_key(self, key: bytes, last: int, span: Span, respond: Respond) -> None:
        respond(Failure(Code.REJECTED, not_indexed(self.machine.topic)))

    def _read_key(self, key: bytes, request: Fetch, respond: Respond) -> None:
        respond(Failure(Code.REJECTED, not_indexed(self.machine.topic)))

    def _push(self, request: Fetch) -> Reply | None:
        """The answer to a standing fetch, or None while it should stand. It never costs a read of the disk."""
        state = self.machine.state
        if state.sealed:
            return deleted(self.machine.topic)
        if request.position < state.end_position:
            if request.key is not None:
                return self._fetched([])
            max_bytes = min(request.max_bytes, MAX_PUSH_BYTES)
            batches = batches_of(self._recent_entries(request.position, max_bytes), request.position)
            return self._fetched(batches if sum(map(len, batches)) <= max_bytes else [])
        # A follower hears of commits late, and would not notice at all if it were cut off.
        may_campaign = self.raft.leading or (request.consistency is Consistency.LOCAL and not self.stopped)
        return None if may_campaign else no_leader(self.label)

    def _read(self, request: Fetch, respond: Respond) -> None:
        state, log, position = self.machine.state, self.raft.log, request.position
        max_bytes = min(request.max_bytes, MAX_FETCH_BYTES)
        if state.sealed:
            respond(deleted(self.machine.topic))
        elif not state.start.position <= position < state.end_position:
            respond(self._fetched([]))
        elif request.key is not None:
            self._read_key(request.key, request, self._impatient(respond))
        elif entries := self._recent_entries(position, max_bytes):
            respond(self._fetched(batches_of(entries, position)))
        else:
            job, respond = partial(Committed(self.journal, log).entries, position, max_bytes), self._impatient(respond)
            self._in_job(job, partial(self._read_finished, position, respond), respond)

    def _impatient(self, respond: Respond) -> Respond:
        """A client waits for as long as its broker is alive, so a read that hangs on the disk is sent elsewhere."""

        def once(reply: Reply) -> None:
            if alarm.callback is not None:
                alarm.cancel()
                respond(reply)

        clock, hung = self.host.clock, f"broker {self.me.broker}'s disk hangs on a read of {self.label}"
        deadline_s = clock.now() + self.raft.context.settings.stall_s
        alarm = clock.call_at(deadline_s, partial(once, Failure(Code.NOT_LEADER, hung)))
        return once

    def _in_job(self, job: Callable[[], T], then: Callable[[T], None], respond: Respond) -> None:
        """A journal that was closed under a job shows it nothing, and that is no answer."""

        def finished(result: Outcome[T]) -> None:
            try:
                found = result.unwrap()
            except Unreadable as error:
                respond(Failure(Code.DAMAGED if error.final else Code.UNAVAILABLE, str(error)))
            except (OSError, StorageError) as error:
                problem = f"broker {self.me.broker} cannot read {self.label}: {error}"
                logger.error("%s", problem)
                respond(Failure(Code.UNAVAILABLE, problem))
            except Exception as error:
                respond(failure_of(error))
            else:
                once_current(partial(then, found), respond, self.label)(not self.stopped)

        self.reader.read(job, finished)

    def _read_finished(self, position: int, respond: Respond, entries: list[ApplicationEntry]) -> None:
        if entries or position < self.machine.state.start.position:
            respond(self._fetched(batches_of(entries, position)))
        else:  # it began at a snapshot, and has yet to apply the trim that says so
            respond(Failure(Code.NOT_LEADER, f"broker {self.me.broker} is catching up on {self.label}"))

    def _recent_entries(self, position: int, max_bytes: int) -> list[ApplicationEntry]:
        """Committed entries from the one that holds `position`, if that one is in memory and has not been trimmed."""
        log = self.raft.log
        oldest = next((entry for entry in log.cached if isinstance(entry, ApplicationEntry)), None)
        if oldest is None or position < max(oldest.lowest_position, self.machine.state.start.position):
            return []
        first = next(
            e for e in reversed(log.cached) if isinstance(e, ApplicationEntry) and e.lowest_position <= position
        )
        entries = log.cached_from(first.index, max(max_bytes, 1))
        return [entry for entry in entries if isinstance(entry, ApplicationEntry) and entry.index <= log.commit_index]

    def _fetched(self, batches: list[bytes]) -> Fetched:
        state = self.machine.state
        self.served_bytes += sum(map(len, batches))
        return Fetched(batches, state.start.position, state.end_position)
