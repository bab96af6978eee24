"""Finds and spoils the files of a topic on the simulated cluster."""

from pathlib import PurePath

import trio

from quorumlog.partitions.raft.settings import RaftSettings
from quorumlog.tools.verify import compare_cluster

QUICK = RaftSettings(election_timeout_s=0.2, heartbeat_interval_s=0.05)


def value(number):
    return b"<%03d>" % number + bytes((number * 31 + n * n * 7 + n) % 251 for n in range(200))


async def fill(cluster, log, count=16, **settings):
    """Topic t, with about three records in each segment. Returns once every replica has marked them as committed."""
    await log.create_topic("t", **{"segment_bytes": 1024, **settings})
    for number in range(count):
        await log.append("t", value(number))
    await trio.sleep(cluster.timeout_s)
    return [value(number) for number in range(count)]


def files(machine, partition, suffix=None):
    everything = machine.disk.files(PurePath("/data/replicas")).items()
    return {
        p: data for p, data in everything if p.parent.name.startswith(f"{partition}-") and suffix in (None, p.suffix)
    }


def contents(machine, partition):
    return {path.name: data for path, data in files(machine, partition).items()}


def flip(machine, path, offset):
    data = bytearray(machine.disk.files()[path])
    data[offset] ^= 4
    machine.disk.overwrite(path, data)


def flip_record(machine, partition, number):
    """Returns the path of its segment."""
    mark = value(number)[:5]
    [(path, data)] = [(path, data) for path, data in files(machine, partition, ".log").items() if mark in data]
    flip(machine, path, data.index(mark) + 1)
    return path


async def read(log, **options):
    return [record.value async for record in log.read("t", partition=0, **options)]


async def read_own_copy(cluster, broker):
    async with cluster.client(only=broker) as log:
        return await read(log, consistency="local")


async def verify(cluster):
    async with cluster.client() as log:
        return await compare_cluster(log)


def problems(machine, kind):
    return [problem for problem in machine.node.problems.current() if problem.kind == kind]


async def restart_all(cluster):
    for machine in cluster.machines:
        machine.kill()
    for machine in cluster.machines:
        machine.start()
    await cluster.until(lambda: all(machine.node for machine in cluster.machines))
