"""Produce. Each batch is proposed as it arrives, once: a retry is the client's, which knows its own order."""

from functools import partial

import trio
from msgspec import Struct

from ...protocol.batch import FOLLOWS_FLAG, NO_PRODUCER, Envelope, Kind
from ...protocol.cluster import Topic
from ...protocol.errors import Rejected
from ...protocol.ids import PartitionId
from ...protocol.kafka_batch import BadTimestamp, Corrupt, TooLarge, envelope_for
from ...protocol.limits import PRODUCER_MEMORY_MS
from ...protocol.replies import Appended, Failure, Reply
from ...protocol.requests import Append
from .errors import NO_TRANSACTIONS, Error, Refusal, refusal_for
from .session import Session, partition_of
from .wire import Message, Response

_FIRST_BATCHED_VERSION = 3  # the older ones are announced only because librdkafka would otherwise not compress
_BATCHES_AT_ONCE = 64  # before other tasks get a turn
_UNSETTLED_S = PRODUCER_MEMORY_MS / 1000 / 2
_MAX_UNSETTLED = 20_000
_ERRORS: dict[type, Error] = {
    Corrupt: Error.CORRUPT_MESSAGE,
    TooLarge: Error.MESSAGE_TOO_LARGE,
    BadTimestamp: Error.INVALID_TIMESTAMP,
}


class _Unsettled(Struct, frozen=True, gc=False):
    """The first batch that a producer has sent to a partition since one was written."""

    producer: tuple[int, int]
    sequence: int
    sent_s: float


class Production:
    """One request, whose batches are under way."""

    def __init__(self, session: Session, acks: int) -> None:
        self.topics: list[Response] = []
        self.open_batches = 1  # one more until all have been proposed
        self.finished = trio.Event()
        self._session = session
        self._acks = acks

    def settle(self) -> None:
        self.open_batches -= 1
        if not self.open_batches:
            self.finished.set()

    async def response(self) -> Response | None:
        await self.finished.wait()
        failures = [it for topic in self.topics for it in topic["partition_responses"] if it["error_code"]]
        for failure in failures:
            # With no acknowledgements, a closed connection is all that a producer can be told.
            if not self._acks or failure["error_code"] is Error.MESSAGE_TOO_LARGE:
                self._session.farewell = failure["error_message"] or failure["error_code"].name
        return {"responses": self.topics} if self._acks else None


class Producer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._unsettled: dict[PartitionId, _Unsettled] = {}

    async def init_producer_id(self, request: Message, version: int) -> Response:
        if request.transactional_id is not None:
            return {"error_code": NO_TRANSACTIONS[0], "producer_epoch": -1}
        return {"producer_id": self._session.service.random.getrandbits(63)}

    async def begin(self, request: Message, version: int) -> Production:
        production, count = Production(self._session, request.acks), 0
        refusal = _refuse_request(request, version)
        for wanted in request.topic_data:
            topic = refusal or await self._session.topic(wanted.name, (it.index for it in wanted.partition_data))
            outcomes: list[Response] = []
            production.topics.append({"name": wanted.name, "partition_responses": outcomes})
            for part in wanted.partition_data:
                outcomes.append(outcome := {"index": part.index, "error_code": Error.NONE, "base_offset": -1})
                try:
                    self._propose(production, topic, part, outcome)
                except Refusal as error:
                    outcome |= error.fields()
                if (count := count + 1) % _BATCHES_AT_ONCE == 0:
                    await trio.lowlevel.checkpoint()
        production.settle()
        return production

    def _propose(self, production: Production, topic: Topic | Refusal, part: Message, outcome: Response) -> None:
        records = part.records or b""
        try:
            envelope = envelope_for(records)
        except Rejected as error:
            partition_of(topic, part.index)
            raise Refusal(_ERRORS.get(type(error), Error.INVALID_RECORD), str(error)) from None
        partition = partition_of(topic, part.index)
        assert isinstance(topic, Topic)
        if envelope.producer_id != NO_PRODUCER and self._follows_unsettled(partition, envelope):
            envelope.flags = FOLLOWS_FLAG
        production.open_batches += 1
        answered = partial(self._answered, production, topic.name, partition, outcome)
        self._session.caller.route(Append(partition, envelope.wrap(records)), answered)

    def _follows_unsettled(self, partition: PartitionId, envelope: Envelope) -> bool:
        """A partition lets a producer that it does not know begin anywhere, so a second batch could pass the first."""
        producer, now_s = (envelope.producer_id, envelope.epoch), self._session.clock.now()
        first = self._unsettled.get(partition)
        if first and first.producer == producer and now_s - first.sent_s < _UNSETTLED_S:
            return envelope.sequence != first.sequence
        if len(self._unsettled) >= _MAX_UNSETTLED:
            self._unsettled.clear()
        self._unsettled[partition] = _Unsettled(producer, envelope.sequence, now_s)
        return False

    def _answered(
        self, production: Production, name: str, partition: PartitionId, outcome: Response, reply: Reply
    ) -> None:
        if isinstance(reply, Appended):
            self._unsettled.pop(partition, None)
            if reply.kind == Kind.RECORDS:
                outcome["base_offset"] = reply.position
        else:
            assert isinstance(reply, Failure)
            self._session.doubt(name)
            outcome |= refusal_for(Append(partition, b""), reply).fields()
        production.settle()


def _refuse_request(request: Message, version: int) -> Refusal | None:
    if version < _FIRST_BATCHED_VERSION:
        return Refusal(Error.UNSUPPORTED_VERSION, "use a client for Kafka 0.11 or later")
    if request.acks not in (-1, 0, 1):
        return Refusal(Error.INVALID_REQUIRED_ACKS, "acks must be 0, 1 or all")
    return Refusal(*NO_TRANSACTIONS) if request.transactional_id is not None else None
