from collections import Counter

import trio

from quorumlog.broker.peers.wire import PeerHeartbeat
from tests.simulation.cluster import Shape, SimulatedCluster

WATCH_S = 20


def idle_frames(partitions, dead=()):
    """How many frames of each kind and size the brokers send in a while, once every partition has had a record."""

    async def main(cluster):
        await cluster.start()
        async with cluster.client() as log:
            await log.create_topic("t", partitions=partitions)
            async with log.producer("t") as producer:
                for number in range(partitions):
                    await producer.send(b"%d" % number, partition=number)
        for broker in dead:
            cluster[broker].kill()
        await trio.sleep(10)
        since_s = cluster.now_s
        await trio.sleep(WATCH_S)
        return Counter((type(frame.message), frame.size_bytes) for frame in cluster.frames(since_s))

    return SimulatedCluster(Shape()).run(main)


def test_idle_cluster_sends_as_many_frames_with_200_partitions_as_with_2():
    few = idle_frames(2)
    assert idle_frames(200) == few
    # Each of six directions has ten heartbeats a second for control, and one for data.
    assert [(kind, count) for (kind, _), count in sorted(few.items(), key=lambda it: it[1])] == [
        (PeerHeartbeat, 6 * WATCH_S),  # on the data connections
        (PeerHeartbeat, 6 * 10 * WATCH_S),
    ]


def test_dead_broker_keeps_no_partition_talking():
    assert {kind for kind, _ in idle_frames(12, dead=[3])} == {PeerHeartbeat}
