"""An old segment has lost its sidecar, and entries of which no replica has a good copy."""

import pytest
import trio

from quorumlog import Unavailable
from quorumlog.partitions.storage.formats import FILE_HEADER_BYTES
from tests.simulation.cluster import simulated

from .damage import QUICK, files, fill, flip, flip_record, problems, read, restart_all, value


def records(*numbers):
    def spoil(machine, partition, _):
        for number in numbers:
            flip_record(machine, partition, number)

    return spoil


def cut(size_bytes):
    return lambda machine, _, path: machine.disk.overwrite(path, machine.disk.files()[path][:size_bytes])


def first_frame(offset):
    return lambda machine, _, path: flip(machine, path, FILE_HEADER_BYTES + offset)


def segment_of(machine, partition, number):
    return next(path for path, data in files(machine, partition, ".log").items() if value(number)[:5] in data)


def terms(replica):
    log = replica.raft.log
    return [log.term_at(index) for index in range(log.start_index, log.commit_index + 1)]


async def restart_damaged(cluster, partition, number, spoil):
    """Spoils the segment of that record on every replica. Returns one replica's machine, path and good bytes."""
    for broker in cluster.replicas(partition):
        machine = cluster[broker]
        path = segment_of(machine, partition, number)
        good = machine.disk.files()[path]
        machine.kill()
        spoil(machine, partition, path)
        machine.disk.remove(path.with_suffix(".index"))
    await restart_all(cluster)
    return machine, path, good


@pytest.mark.parametrize(
    ("spoil", "first", "last"),
    [
        pytest.param(records(3), 3, 3, id="first entry"),
        pytest.param(records(5), 5, 5, id="last entry"),
        pytest.param(records(3, 4), 3, 4, id="two entries"),
        pytest.param(first_frame(5), 3, 5, id="a length"),
        pytest.param(cut(500), 4, 5, id="cut"),
        pytest.param(cut(0), 3, 5, id="emptied"),
        pytest.param(cut(0), 0, 2, id="oldest emptied"),
    ],
)
@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.thorough)])
@simulated(raft=QUICK)
async def test_range_is_named_and_the_rest_is_served_until_the_file_is_put_back(cluster, replicas, spoil, first, last):
    async with cluster.client() as log:
        values = await fill(cluster, log, 10, replicas=replicas)
        partition = cluster.partition_id("t")
        machine, path, good = await restart_damaged(cluster, partition, first, spoil)
        for _ in range(2):  # the second time, with any sidecar that the first has saved
            assert await read(log, start=last + 1) == values[last + 1 :]
            assert not first or await read(log, limit=first) == values[:first]
            for start in (first, last):
                with pytest.raises(Unavailable, match=f"^positions {first}-{last} of t/0 cannot be read: .*no replica"):
                    await read(log, start=start)
            await restart_all(cluster)
        await log.append("t", b"more")

        machine.disk.overwrite(path, good)
        await cluster.until(lambda: not any(problems(it, "damage") for it in cluster.machines))
        assert await read(log) == [*values, b"more"]
        await restart_all(cluster)
        assert await read(log) == [*values, b"more"]


@pytest.mark.parametrize("lost", ["records before", "first of the term", "records after", "both sides"])
@simulated(raft=QUICK)
async def test_terms_around_an_election_are_exact_or_the_replica_stays_stopped(cluster, lost):
    def spoil(machine, partition, path):
        if lost != "first of the term":
            flip_record(machine, partition, 3 if lost != "records after" else 4)
        if lost in ("first of the term", "both sides"):
            flip(machine, path, size_bytes + 21)

    async with cluster.client() as log:
        values = await fill(cluster, log, 4, replicas=1)
        partition = cluster.partition_id("t")
        [broker] = cluster.replicas(partition)
        size_bytes = len(cluster[broker].disk.files()[segment_of(cluster[broker], partition, 3)])
        await restart_all(cluster)
        for number in range(4, 10):
            values.append(value(number))
            await log.append("t", value(number))
        await trio.sleep(cluster.timeout_s)
        before = terms(cluster.replicas(partition)[broker])
        await restart_damaged(cluster, partition, 3, spoil)
        if lost == "both sides":
            await trio.sleep(10 * cluster.timeout_s)
            assert problems(cluster[broker], "damage") and not cluster.replicas(partition)
        else:
            assert await read(log, start=5) == values[5:]
            assert terms(cluster.replicas(partition)[broker])[: len(before)] == before
