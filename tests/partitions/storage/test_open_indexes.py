"""A process keeps only so many indexes of keys open."""

from concurrent.futures import ThreadPoolExecutor

from quorumlog.partitions.storage.key_index import OpenIndexes


def test_indexes_that_take_turns_on_threads_lose_nothing_and_few_stay_open(tmp_path):
    def add_one(index):
        index.open()
        assert index.version(b"k") == index.end_position
        index.add([(b"k", index.end_position)], index.end_position + 1)
        index.release()

    directories = [tmp_path / str(number) for number in range(6)]
    for directory in directories:
        directory.mkdir()
    indexes = list(map(OpenIndexes(max_idle=2, max_cache_bytes=2**26).new_index, directories))
    with ThreadPoolExecutor(4) as threads:
        for _ in range(3):
            list(threads.map(add_one, indexes))
            assert len(list(tmp_path.glob("*/keys.db-wal"))) == 2  # which is there while its index is open
    assert [index.end_position for index in indexes] == [3] * 6
    for index in indexes:
        index.close()
    assert not list(tmp_path.glob("*/keys.db-wal"))
