"""The parsers that are fuzzed. To add one, write a module like these, and list it here.

Its `seeds()` yields valid inputs. Its `parse(data)` says whether the input was accepted, and raises only at a fault.
`MAX_ALLOCATED_BYTES` is the most that parsing may hold at once. `WORDS` are spliced into inputs.
"""

import tracemalloc

from . import batches, frames, kafka_batches, kafka_requests, segments

TARGETS = {
    "frames": frames,
    "batches": batches,
    "segments": segments,
    "kafka-batches": kafka_batches,
    "kafka-requests": kafka_requests,
}


def attempt(target, data):
    """Whether the input was accepted. Any exception is a finding. `tracemalloc` must be on."""
    assert tracemalloc.is_tracing()
    tracemalloc.reset_peak()
    before_bytes = tracemalloc.get_traced_memory()[0]
    accepted = target.parse(data)
    peak_bytes = tracemalloc.get_traced_memory()[1] - before_bytes
    assert peak_bytes <= target.MAX_ALLOCATED_BYTES, f"{len(data):,} bytes of input took {peak_bytes:,} of memory"
    return accepted
