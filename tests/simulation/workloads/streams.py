"""Reads of one key, on a topic that indexes them. Each gives exactly that key's committed records."""

from contextlib import suppress

import trio

from quorumlog import Rejected, Unavailable
from quorumlog.protocol.partitioner import partition_for_key
from tests.simulation.checks.violation import Violation

KEYS = [b"a", b"b", b"long enough to go by its digest in the index"]  # producers write the first two as well


def some_stream(world):
    return world.random.choice([topic for topic in world.topics if topic.index_keys]), world.random.choice(KEYS)


async def read_key(world, log):
    choice, follow = world.random.choice, world.chance(0.2)
    options = {"consistency": choice(["linearizable", "lease", "local"]), "last": choice([None, None, 1, 3])}
    with suppress(Unavailable), trio.move_on_after(world.timeouts_s(2, 10)):
        await checked_read_key(world, log, *some_stream(world), follow=follow, **options)


async def checked_read_key(world, log, topic, key, *, consistency, last=None, follow=False):
    """Returns the version that it reached."""
    ledger, local = world.ledger(topic, partition_for_key(key, topic.partitions)), consistency == "local"
    stream = ledger.streams[key]
    floor = 0 if local else len(stream)
    version = None

    def check(holds, problem):
        if not holds:
            raise Violation("a keyed read gives the key's records", f"{key} of {ledger.label} at {stream}: {problem}")

    try:
        async with log.read(topic.name, key=key, consistency=consistency, last=last, follow=follow) as records:
            async for record in records:
                ours = world.history.check_record(record) is ledger and record.position in stream
                check(ours and record.key == key, f"it gave {record}")
                if version is None:
                    version = first = stream.index(record.position) if last else 0
                    check(not first or floor <= first + last <= len(stream), f"the last {last} began at {first}")
                check(stream.index(record.position) == version, f"it gave {record.position} for version {version}")
                version += 1
    except Rejected:
        if not local:  # a local one may have asked a broker that has no copy
            raise
        return version or 0
    check((version or 0) >= floor, f"it ended at version {version}, after commit of {floor}")
    if version:
        check(not last or version - first == min(last, version), f"the last {last} were {first} to {version}")
        world.cluster.trace.count("keyed read", topic.name, key, version)
    return version or 0
