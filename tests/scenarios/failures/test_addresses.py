"""Brokers that change address, and a client that has only a port forward."""

import errno
import socket

import pytest
import trio

from quorumlog import PositionConflict, TopicNotFound
from quorumlog.net.sockets import connect_tcp
from quorumlog.protocol.addresses import Address
from tests.simulation import cluster as cluster_module
from tests.simulation.cluster import simulated
from tests.simulation.network import Port, address_of

from .support import CALM, others, writing


class Ports:
    """Only a broker's present port leads to it. New clients are given that one, or a forward if there is one."""

    def __init__(self, monkeypatch):
        self.moved = {}
        self.forward = None
        connect = Port.connect

        async def connect_if_open(port, address, *timeout_scope):
            broker = int(address.host.removeprefix("broker"))
            is_client = isinstance(port._host, str)
            if address != (self.forward if is_client and self.forward else self.address_of(broker)):
                await trio.sleep(0.001)
                raise OSError(errno.EHOSTUNREACH, "No route to host")
            return await connect(port, address, *timeout_scope)

        monkeypatch.setattr(Port, "connect", connect_if_open)
        monkeypatch.setattr(cluster_module, "address_of", lambda broker: self.forward or self.address_of(broker))

    def address_of(self, broker):
        return self.moved.get(broker, address_of(broker))

    def move(self, *machines):
        """Only the settings of those that move are changed."""
        for machine in machines:
            machine.kill()
            self.moved[machine.id] = Address(f"broker{machine.id}", self.address_of(machine.id).port + 1)
        for machine in machines:
            machine.settings = machine.settings.model_copy(update={"peers": machine.settings.peers | self.moved})


@pytest.fixture
def ports(monkeypatch):
    return Ports(monkeypatch)


@pytest.mark.parametrize("broker", [1, 3], ids=["one that dials", "one that is dialled"])
@simulated(raft=CALM)
async def test_broker_returns_at_a_new_address_that_only_it_is_told(cluster, ports, broker):
    async with writing(cluster) as writer:
        await writer.write()
        ports.move(cluster[broker])
        await writer.write()
        await cluster.start()
        await writer.settled()
        cluster[2].kill()  # so that the one that moved is needed
        await writer.write()
        addresses = {it.id: it.address for it in (await writer.log.status()).brokers}
        assert addresses[broker] == str(ports.moved[broker])


@simulated(raft=CALM)
async def test_every_broker_returns_at_a_new_address_by_its_settings_alone(cluster, ports):
    async with writing(cluster) as writer:
        await writer.write()
        ports.move(*cluster.machines)
        await cluster.start()
        async with cluster.client() as log:
            await writer.write(log=log)


def test_name_is_resolved_at_each_connection(monkeypatch):
    async def reaches(listener):
        found = (socket.AF_INET, socket.SOCK_STREAM, 0, "", listener.getsockname())

        def resolve(host, port, family=0, type=0, proto=0, flags=0):
            if flags & socket.AI_NUMERICHOST:
                raise socket.gaierror(socket.EAI_NONAME, "not a number")
            return [found]

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        (await connect_tcp(Address("localhost", first_port))).close()
        listener.accept()[0].close()

    first_port = None
    for _ in range(2):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            first_port = first_port or listener.getsockname()[1]
            trio.run(reaches, listener)


@simulated(raft=CALM)
async def test_everything_works_through_a_port_forward_to_one_broker(cluster, ports):
    ports.forward = Address("broker2", 9999)
    async with writing(cluster, only=2, partitions=3) as writer:
        log = writer.log
        await writer.settled()
        assert {it.leader for it in (await log.status()).partitions} == {1, 2, 3}
        async with log.read("t", follow=True, limit=6) as following:
            for number in range(3):
                await writer.write(partition=number, expected_position=0)
            with pytest.raises(PositionConflict):
                await writer.write(expected_position=0)
            await log.transfer_leader("t", 0, to=3)
            cluster[3].kill()
            for number in range(3):
                await writer.write(partition=number)
            assert {(it.partition, it.position): it.value async for it in following} == writer.acked
        async with log.consumer("t", group="g", follow=False) as consumer:
            assert {(it.partition, it.position): it.value async for it in consumer} == writer.acked
        assert [it.position for it in (await log.describe_group("g")).partitions] == [2, 2, 2]

        await cluster.start()
        await log.create_topic("lone", partitions=3, replicas=1, index_keys=True)
        for key in "abcdef":
            await log.append("lone", key, key=key, expected_version=0)
            assert [it.value async for it in log.read("lone", key=key)] == [key.encode()]
        await log.delete_topic("lone")
        with pytest.raises(TopicNotFound):
            await log.positions("lone")
        assert {it.peer.host for it in cluster.network.streams if it.host in cluster.clients}.isdisjoint(
            others(cluster, 2)
        )
        ports.forward = None
