"""Which partition a key belongs to. The hash is Kafka's murmur2, so both systems place a key alike."""

from struct import unpack_from

_SEED = 0x9747B28C
_MIX = 0x5BD1E995
_MASK = 0xFFFFFFFF


def murmur2(data: bytes) -> int:
    words = len(data) // 4
    state = _SEED ^ len(data)
    for word in unpack_from(f"<{words}I", data):
        word = word * _MIX & _MASK
        state = (state * _MIX ^ (word ^ word >> 24) * _MIX) & _MASK
    if tail := data[words * 4 :]:
        state = (state ^ int.from_bytes(tail, "little")) * _MIX & _MASK
    state = (state ^ state >> 13) * _MIX & _MASK
    return state ^ state >> 15


def partition_for_key(key: bytes, partitions: int) -> int:
    return (murmur2(key) & 0x7FFFFFFF) % partitions
