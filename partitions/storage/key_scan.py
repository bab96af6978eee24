"""Checks every row of an index of keys against the log, in steps between which the index may grow."""

from hashlib import blake2b

from .key_index import MODULUS, KeyIndex


def digest_of(short_key: bytes, position: int) -> int:
    """One record's hash. Hashes are summed, so the log and the index may list the records in different orders."""
    return int.from_bytes(blake2b(b"%d %b" % (position, short_key), digest_size=8).digest())


class KeyScan:
    """`log_digest` is the sum of `digest_of` over the log's records before `end_position`."""

    def __init__(self, end_position: int, log_digest: int) -> None:
        self._end_position = end_position
        self._unmatched = log_digest
        self._key, self._position = b"", -1  # of the latest row
        self._version = self._checksum = 0  # of that key, so far

    def advance(self, index: KeyIndex, max_rows: int) -> bool:
        """Whether it has reached the end. Raises sqlite3.Error if the index is damaged."""
        rows = index.rows_after(self._key, self._position, max_rows)
        for key, position, previous in rows:
            if not (type(key) is bytes and type(position) is int and (key, position) > (self._key, self._position)):
                raise index.damaged("the order of its records")
            if key != self._key:
                self._end_key(index)
            if previous != self._position:
                raise index.damaged("the chain of a key's records")
            self._key, self._position = key, position
            self._version += 1
            self._checksum += position % MODULUS
            if position < self._end_position:
                self._unmatched -= digest_of(key, position)
        if len(rows) == max_rows:
            return False
        self._end_key(index)
        if self._unmatched:
            raise index.damaged("its records, which are not those of the log")
        return True

    def _end_key(self, index: KeyIndex) -> None:
        if self._version and index.summary(self._key) != (self._version, self._checksum, self._position):
            raise index.damaged("a key's summary")
        self._position, self._version, self._checksum = -1, 0, 0
