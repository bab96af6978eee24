"""A data directory, or one replica's, is copied, and the copy is put back later. One loss at a time, as in wipes.py."""

from copy import deepcopy
from functools import partial
from pathlib import PurePath

from quorumlog.partitions.raft.entries import Member
from quorumlog.partitions.storage.replica_store import name_of
from quorumlog.protocol.ids import CATALOG
from tests.simulation.disk import _Directory

from .wipes import begin_loss, lose_disk, may_lose, remember_metastore, suspect_log


async def roll_back(world, chance_of_one_replica=0.3):
    cluster, machine, random = world.cluster, world.victim(), world.random
    if not world.clients or not machine.node or machine.disk_has_failed:
        return
    if world.chance(0.5):
        random.choice([machine.kill, machine.cut_power])()
    copy = Copy(machine)
    rows = [row for row in copy.metastore[1].values() if not row.retired]
    row = random.choice(rows) if rows and world.chance(chance_of_one_replica) else None
    for _ in range(random.choice([1, 1, 2])):
        await world.sleep(*random.choice([(0.05, 1), (1, 5)]))
        await cluster.until(lambda: machine.node and may_lose(cluster, machine), within_s=float("inf"))
        if copy.metastore[0].disk_id in cluster.referee.ledgers[CATALOG].machine.state.removed:
            return  # it would be refused by name, as any removed directory is, until an operator empties it
        if row is None:
            copy.put_back(cluster)
        elif (now := machine.metastore.row(row.partition)) and not now.retired and now.incarnation == row.incarnation:
            copy.put_back_replica(cluster, row.partition)


class Copy:
    """Of a machine's disk at one moment. If the broker is running, it is what a power cut would leave."""

    def __init__(self, machine):
        self.metastore = remember_metastore(machine)
        self._machine = machine
        self._disk = deepcopy(machine.disk._root)
        self._disk.lose_power(machine.disk.random)

    def put_back(self, cluster):
        machine, (identity, rows) = self._machine, self.metastore
        begin_loss(cluster, machine, "later state")
        machine.disk._root = deepcopy(self._disk)
        machine.metastore._identity, machine.metastore._rows = identity, dict(rows)
        cluster.referee.lost.update((row.partition, Member(machine.id, row.incarnation)) for row in rows.values())
        cluster.referee.suspects.add_copy(machine, partial(lose_disk, cluster, machine))

    def put_back_replica(self, cluster, partition):
        machine = self._machine
        path = PurePath(machine.settings.data, "replicas", name_of(machine.metastore.row(partition)))
        copy = self._disk
        for name in path.parts[1:]:
            if (copy := copy.entries.get(name)) is None:
                return
        suspect_log(cluster, machine, partition)
        begin_loss(cluster, machine, "later state of a replica", partition)
        replica_store = machine.disk._find(path.parent, _Directory)
        replica_store.change({path.name: deepcopy(copy)})
        replica_store.sync()
