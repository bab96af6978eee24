"""What a partition remembers of each producer, so that a retry is never taken for a new batch."""

from collections import OrderedDict

from msgspec import Struct

from quorumlog.protocol.batch import FOLLOWS_FLAG, KAFKA_FORMAT, NO_PRODUCER, SEQUENCE_MODULUS, Envelope, next_sequence
from quorumlog.protocol.limits import PRODUCER_MEMORY_MS, REMEMBERED_BATCHES
from quorumlog.protocol.replies import Appended, Code, Failure

MAX_PRODUCERS = 100_000
_MAX_ASKED_TO_RESEND = 10_000
# One entry moves the log's clock no further than this, so a leader with a wrong date cannot expire every producer.
_MAX_CLOCK_STEP_MS = 30_000
# The outcome of a batch that stops its producer is logged with this many more records than it had. The batches behind
# it then meet a gap in the sequence, on a leader of any version, and nothing is written until the next epoch.
STOP_COUNT = SEQUENCE_MODULUS * 3 // 4


class BatchOutcome(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    sequence: int
    count: int  # 0 for a Kafka batch that was rejected; `reason` is then its own count, in decimal
    kind: int
    position: int
    reason: str


class ProducerState(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    id: int
    epoch: int
    seen_ms: int  # on the log's clock
    batches: tuple[BatchOutcome, ...]  # oldest first, and never empty


class SavedProducers(Struct, array_like=True, forbid_unknown_fields=True):
    clock_ms: int = 0
    last_append_ms: int = 0
    producers: list[ProducerState] = []


class Producers:
    """The latest outcomes of each producer's batches. An idle producer expires by the log's clock.

    That clock advances only with the append times of logged batches, so every replica expires the same producers.
    """

    def __init__(self, saved: SavedProducers) -> None:
        self._clock_ms = saved.clock_ms
        self._last_append_ms = saved.last_append_ms
        self._by_id = OrderedDict((producer.id, producer) for producer in saved.producers)  # longest silent first
        self._asked_to_resend: dict[int, tuple[int, int]] = {}  # epoch and sequence, by producer; never saved

    def save(self) -> SavedProducers:
        return SavedProducers(self._clock_ms, self._last_append_ms, list(self._by_id.values()))

    def judge(self, envelope: Envelope, age_ms: int, append_ms: int) -> Appended | Failure | None:
        """None for the producer's next batch, the first outcome for a repeat, and otherwise a refusal."""
        if envelope.producer_id == NO_PRODUCER:
            return None
        producer, kafka = self._by_id.get(envelope.producer_id), envelope.payload_format == KAFKA_FORMAT
        if producer is None:
            if age_ms > PRODUCER_MEMORY_MS // 2:
                return _FORGOTTEN
            if len(self._by_id) >= MAX_PRODUCERS and not self._clock_has_stood_still(append_ms):
                return _FULL
            if kafka and envelope.sequence and not envelope.flags & FOLLOWS_FLAG:
                return self._judge_unexpected_sequence(envelope)
        if producer is None or envelope.epoch > producer.epoch:
            return None if envelope.sequence == 0 else _GAP
        if envelope.epoch < producer.epoch:
            code = Code.OLD_EPOCH if kafka else Code.REJECTED
            return Failure(code, f"the batch has epoch {envelope.epoch}; its producer is at {producer.epoch}")
        newest = producer.batches[-1]
        behind = (next_sequence(newest.sequence, newest.count) - envelope.sequence) % SEQUENCE_MODULUS
        if behind == 0:
            if not newest.count:
                self._asked_to_resend.pop(producer.id, None)
            return None
        for batch in producer.batches:
            if (batch.sequence, batch.count % STOP_COUNT) == (envelope.sequence, envelope.count):
                return Appended(batch.kind, batch.position, batch.reason)
        passes_rejected = not newest.count and envelope.sequence == next_sequence(newest.sequence, int(newest.reason))
        if passes_rejected and not envelope.flags & FOLLOWS_FLAG:
            return self._judge_unexpected_sequence(envelope)
        return _FORGOTTEN if behind < SEQUENCE_MODULUS // 2 else _GAP

    def is_rejected(self, envelope: Envelope) -> bool:
        """Whether the producer's latest outcome is already the rejection of a Kafka batch with this numbering."""
        if (producer := self._by_id.get(envelope.producer_id)) is None or producer.epoch != envelope.epoch:
            return False
        newest = producer.batches[-1]
        return (newest.sequence, newest.count, newest.reason) == (envelope.sequence, 0, str(envelope.count))

    def remember(self, envelope: Envelope, reason: str) -> None:
        if envelope.append_ms != self._last_append_ms:
            self._advance_clock(envelope.append_ms)
        if envelope.producer_id == NO_PRODUCER:
            return
        batch = BatchOutcome(envelope.sequence, envelope.count, envelope.kind, envelope.first_position, reason)
        known = self._by_id.pop(envelope.producer_id, None)
        earlier = known.batches[1 - REMEMBERED_BATCHES :] if known and known.epoch == envelope.epoch else ()
        producer = ProducerState(envelope.producer_id, envelope.epoch, self._clock_ms, (*earlier, batch))
        self._by_id[producer.id] = producer

    def _judge_unexpected_sequence(self, envelope: Envelope) -> Failure | None:
        """Refuse a Kafka batch whose predecessor is unknown here, and accept it if it comes a second time.

        The producer may have expired while idle, or have skipped a rejected batch, and then the batch is in order.
        Or an earlier batch is still on its way. A client retries its oldest unanswered batch first, so a batch that
        comes again has none before it.
        """
        numbering = envelope.epoch, envelope.sequence
        if self._asked_to_resend.pop(envelope.producer_id, None) == numbering:
            return None
        if len(self._asked_to_resend) >= _MAX_ASKED_TO_RESEND:
            del self._asked_to_resend[next(iter(self._asked_to_resend))]
        self._asked_to_resend[envelope.producer_id] = numbering
        return _SEND_AGAIN

    def _advance_clock(self, append_ms: int) -> None:
        self._clock_ms += max(0, min(append_ms - self._last_append_ms, _MAX_CLOCK_STEP_MS))
        self._last_append_ms = append_ms
        while self._by_id and self._clock_ms - next(iter(self._by_id.values())).seen_ms > PRODUCER_MEMORY_MS:
            self._by_id.popitem(last=False)

    def _clock_has_stood_still(self, append_ms: int) -> bool:
        """Only a logged batch moves the clock. If a full table refused every batch, no producer would ever expire."""
        return append_ms - self._last_append_ms >= _MAX_CLOCK_STEP_MS


_GAP = Failure(Code.SEQUENCE_GAP, "the batch does not follow its producer's last one")
_FORGOTTEN = Failure(Code.FORGOTTEN, "the batch is too old for the partition to tell whether it is a repeat")
_SEND_AGAIN = Failure(
    Code.UNAVAILABLE, "the partition has none of the producer's earlier batches: send the oldest again"
)
_FULL = Failure(
    Code.UNAVAILABLE,
    f"the partition has had {MAX_PRODUCERS:,} producers in {PRODUCER_MEMORY_MS // 60_000} minutes, which is the limit:"
    " keep a client open rather than making one for each append",
)
