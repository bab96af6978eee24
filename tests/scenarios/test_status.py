"""What `status` says is wrong, on the simulated cluster."""

from quorumlog.cli.status import faults_of
from quorumlog.client.internal import send_request
from quorumlog.partitions.raft.messages import AppendEntries
from quorumlog.protocol.addresses import Address
from quorumlog.protocol.cluster import Problem
from quorumlog.protocol.requests import RemoveBroker
from tests.simulation.cluster import simulated


async def status_when(log, condition):
    while not condition(status := await log.status()):
        pass
    return status


def kinds(status):
    return [problem.kind for problem in status.problems]


@simulated()
async def test_each_loss_is_named_with_its_cure(cluster):
    async with cluster.client(only=1) as log:
        await log.create_topic("t", partitions=5)
        await status_when(log, lambda it: not it.problems)
        cluster[3].kill()
        status = await status_when(log, lambda it: kinds(it)[:1] == ["broker_down"])  # so nothing is critical
        assert faults_of(status) == [
            "broker 3 is down",
            "the catalog and the store of groups out of sync on broker 3",
            "5 partitions out of sync on broker 3 (t/0, t/1, t/2, ...)",
        ]
        assert "cluster remove 3" in status.problems[0].cure

        cluster[2].kill()
        await cluster.until(lambda: not any(it.raft.leading for it in cluster[1].node.registry.running()))
        status = await log.status()
        assert kinds(status) == ["no_controller", "no_coordinator", "leaderless", "broker_down", "broker_down"]
        assert status.controller is None


@simulated()
async def test_topic_is_short_of_replicas_from_the_removal_of_a_dead_broker_until_either_cure(cluster):
    async with cluster.client(only=1) as log:
        await log.create_topic("a")
        await log.create_topic("b")
        cluster[3].kill()
        await status_when(log, lambda it: "broker_down" in kinds(it))
        await log.create_topic("c", replicas=2)
        await send_request(log, RemoveBroker(3))
        status = await status_when(log, lambda it: len(it.brokers) == 2 and set(kinds(it)) <= {"short_of_replicas"})
        assert faults_of(status) == ["2 partitions short of replicas (a/0, b/0)"]
        assert "--join" in status.problems[0].cure and "--replicas" in status.problems[0].cure
        await log.alter_topic("a", replicas=2)
        assert faults_of(await log.status()) == ["1 partition short of replicas (b/0)"]
        cluster.add().start()
        await status_when(log, lambda it: not it.problems)
        await log.alter_topic("c", replicas=3)
        assert "short_of_replicas" not in kinds(await log.status())


@simulated()
async def test_other_brokers_problems_are_gathered_and_a_notice_is_no_fault(cluster):
    async with cluster.client(only=1) as log:
        await status_when(log, lambda it: not it.problems)
        cluster[2].node.problems.note("a", Problem("chore", "notice", "sweeping", "wait"))
        status = await log.status()
        assert (status.problems, faults_of(status)) == ([Problem("chore", "notice", "sweeping", "wait", 2)], [])
        for n in range(25):
            cluster[3].node.problems.note(n, Problem("rot", "critical", f"t/{n} is damaged", "wait"))
        status = await log.status()
        assert kinds(status) == 11 * ["rot"] + ["chore"]
        assert faults_of(status)[-1] == "broker 3 has 15 more of the kind rot"


@simulated()
async def test_lag_counts_the_records_that_a_replica_lacks(cluster):
    async with cluster.client(only=1) as log:
        await log.create_topic("t")
        await log.append("t", b"first")
        await status_when(log, lambda it: it.partitions[0].lag == {1: 0, 2: 0, 3: 0})
        third = cluster[3].node.registry.find_running(cluster.partition_id("t"))
        third.hooks.admit_message.append(lambda message: not isinstance(message, AppendEntries))
        await log.append_batch("t", [b"a", b"b", b"c"])
        await status_when(log, lambda it: it.partitions[0].lag == {1: 0, 2: 0, 3: 3})


@simulated(brokers=5)
async def test_listeners_of_a_broker_in_touch_are_shown_though_the_catalog_is_behind(cluster):
    for broker in 2, 3, 4, 5:
        cluster[broker].kill()
    cluster[2].settings = cluster[2].settings.model_copy(update={"kafka": Address("broker2", 9092)})
    cluster[2].start()
    await cluster.until(lambda: cluster[2].node and 1 in cluster[2].node.cluster_view.present)
    async with cluster.client(only=1) as log:
        assert (await log.status()).brokers[1].listeners == {"kafka": "broker2:9092"}
