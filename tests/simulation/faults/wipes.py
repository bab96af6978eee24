"""Brokers that lose what they had promised to keep, and start again with their usual flags.

The fault model is one loss at a time, and never of a partition's only voter.
"""

from functools import partial
from pathlib import PurePath

from quorumlog.partitions.journal.directory import SEGMENT_SUFFIX
from quorumlog.partitions.journal.formats import FILE_HEADER_BYTES
from quorumlog.partitions.journal.shelf import name_of
from quorumlog.partitions.raft.entries import Member
from quorumlog.protocol.ids import CATALOG

from ..disk import _Directory


async def wipe(world):
    machine, random = world.victim(), world.random
    kind = random.choice(["disk", "disk", "metastore", "newest commits", "marks", "directory", "directory", "tail"])
    earlier, life = remember_metastore(machine), machine.disk.life
    if kind == "newest commits":
        await world.sleep(0.5, 3)
    if not world.clients or not machine.node or machine.disk.life != life or not _may_lose(world.cluster, machine):
        return
    if kind in ("directory", "tail"):
        rows = [row for row in machine.metastore._rows.values() if not row.retired]
        partition = random.choice(rows).partition
        if kind == "directory":
            lose_directory(world.cluster, machine, partition)
        elif machine.id in world.cluster.replicas(partition):  # until it has recovered from a power cut, its mark lags
            lose_tail(world.cluster, machine, partition)
    elif kind != "newest commits":
        {"disk": lose_disk, "metastore": lose_metastore, "marks": lose_marks}[kind](world.cluster, machine)
    elif earlier[0] and earlier[0].founding and not machine.disk_has_failed:
        lose_newest_commits(world.cluster, machine, earlier)


def lose_disk(cluster, machine):
    _begin(cluster, machine, "disk")
    machine.disk._root = _Directory()
    machine.metastore.set_aside()
    machine.key_indexes.images.clear()


def lose_metastore(cluster, machine):
    _begin(cluster, machine, "metastore")
    machine.metastore.set_aside()


def remember_metastore(machine):
    return machine.metastore._identity, dict(machine.metastore._rows)


def lose_newest_commits(cluster, machine, earlier):
    """As when SQLite's write-ahead log is deleted. `earlier` is from `remember_metastore`."""
    if earlier[0] != machine.metastore._identity:
        _begin(cluster, machine, "newest commits")
        machine.metastore._identity, machine.metastore._rows = earlier


def lose_marks(cluster, machine):
    _begin(cluster, machine, "marks")
    machine.disk.overwrite(PurePath(machine.settings.data, "marks"), b"")


def lose_directory(cluster, machine, partition):
    _begin(cluster, machine, "directory", partition)
    shelf = machine.disk._find(PurePath(machine.settings.data, "replicas"), _Directory)
    shelf.change({name_of(machine.metastore.row(partition)): None})
    shelf.sync()


def lose_tail(cluster, machine, partition):
    """The second half of the last segment that holds anything."""
    _begin(cluster, machine, "tail", partition)
    directory = PurePath(machine.settings.data, "replicas", name_of(machine.metastore.row(partition)))
    files = machine.disk.files(directory.parent).items()
    segments = [(path, data) for path, data in files if path.parent == directory and path.suffix == SEGMENT_SUFFIX]
    for path, data in [(path, data) for path, data in segments if len(data) > FILE_HEADER_BYTES][-1:]:
        machine.disk.overwrite(path, data[: max(FILE_HEADER_BYTES, len(data) // 2)])


def _begin(cluster, machine, what, partition=None):
    machine.kill()
    cluster.trace.count(f"{what} lost", machine.id, partition)
    machine.wiped = True
    for row in machine.metastore._rows.values():
        if partition in (None, row.partition):
            cluster.referee.lost.add((row.partition, Member(machine.id, row.incarnation)))
    # The marks are what tells a loss from a torn write. They reach the disk within 100 ms, and that has passed.
    marks = PurePath(machine.settings.data, "marks")
    machine.disk.overwrite(marks, machine.disk.files()[marks])
    if len(cluster.brokers) != len(cluster.machines):
        cluster.point_at_others(machine)


def _may_lose(cluster, machine):
    referee = cluster.referee
    state = referee.ledgers[CATALOG].machine.state
    if any(each.id not in state.brokers or state.brokers[each.id].disk_id != each.disk_id for each in cluster.members):
        return False
    for partition, placement in state.placements():
        ledger = referee.ledgers.get(partition)
        configurations = list(filter(None, ledger.configurations_in_play())) if ledger else []
        halves = [placement.voters, *(half for each in configurations for half in (each.voters, each.outgoing))]
        for half in halves if configurations else [*halves, placement.founders]:
            if any(map(partial(referee.is_lost, partition), half)) or {it.broker for it in half} == {machine.id}:
                return False
    return True
