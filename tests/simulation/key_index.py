"""Counts the rare paths of the indexes of keys, and of snapshots that are stored as deltas."""

from contextlib import contextmanager
from unittest.mock import patch

from quorumlog.partitions.records.key_backpressure import KeyBackpressure
from quorumlog.partitions.storage import directory
from quorumlog.partitions.storage.key_index import KeyIndex, _Merge


@contextmanager
def watching_key_indexes(trace):
    open_index, advance, admits = KeyIndex.open, _Merge.advance, KeyBackpressure._admits
    apply_deltas = directory.apply_deltas

    def opened(index):
        was_open = index._opened
        open_index(index)
        if not was_open and 0 < index.view.end_position < index._trusted_position:
            trace.count("key index set back")

    def advanced(merge, min_rows):
        if finished := advance(merge, min_rows):
            trace.count("key runs merged")
        return finished

    def judged(backpressure, records):
        if not (admitted := admits(backpressure, records)):
            trace.count("append held for the key index")
        return admitted

    def applied(base, deltas):
        trace.count("snapshot read from deltas")
        return apply_deltas(base, deltas)

    with (
        patch.object(directory, "apply_deltas", applied),
        patch.object(KeyIndex, "open", opened),
        patch.object(_Merge, "advance", advanced),
        patch.object(KeyBackpressure, "_admits", judged),
    ):
        yield
