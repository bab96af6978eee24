"""A Kafka batch, as a leader checks it and readers get it. An input is a form, a count, and then the rest.

The rest is a whole batch, or its records: plain ones for a codec to compress, or ones that claim to be compressed.
The last two get a true header and checksum.
"""

from quorumlog.protocol.batch import Envelope, as_native, check_batch, check_kafka_batch, envelope_for, read_batch
from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.limits import MAX_BATCH_BYTES
from tests.protocol.kafka_batches import CODECS, raw_batch, record

from .words import KAFKA

MAX_ALLOCATED_BYTES = 3 * MAX_BATCH_BYTES
WORDS = KAFKA

_FORMS = [
    lambda rest, _: rest,
    *(lambda rest, count, codec=codec: raw_batch(rest, count, codec=codec) for codec in CODECS),
    *(lambda rest, count, number=number: raw_batch(rest, count, attributes=number) for number, _ in CODECS.values()),
]


def seeds():
    records = record(0, b"value" * 9) + record(1, None, b"key", [(b"name", b"h"), ("é".encode(), None)], delta_ms=-7)
    rests = [raw_batch(records, 2, producer=(1, 0, 5))]
    rests += [records] * len(CODECS) + [bytes(compress(records)) for _, compress in CODECS.values()]
    return [bytes([form, 2]) + rest for form, rest in enumerate(rests)]


def parse(data):
    """Whatever the leader accepts, a native reader can decode, to the same records."""
    form, count = data[:2].ljust(2, b"\0")
    sent = _FORMS[form % len(_FORMS)](data[2:], count)
    try:
        envelope = envelope_for(sent)
        check_kafka_batch(envelope, envelope.wrap(sent))
    except Rejected:
        return False
    stored = envelope.wrap(sent)
    native = as_native(envelope, stored)
    check_batch(Envelope.of(native), native)
    records = list(read_batch(stored, "t", 0))
    assert len(records) == envelope.count
    assert records == list(read_batch(native, "t", 0))
    return True
