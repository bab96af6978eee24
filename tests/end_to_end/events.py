"""What befalls the programs. Each is `async def event(world, log)`, begins on a whole cluster, and runs by itself."""

from contextlib import suppress

import trio

from quorumlog import Rejected
from quorumlog.client.internal import send_request
from quorumlog.protocol.requests import Rebalance
from tests.scenarios.test_forced_recovery import recover
from tests.simulation.checks.violation import Violation
from tests.simulation.faults.rollbacks import Copy
from tests.simulation.faults.wipes import lose_disk

from .blocking import back_up, restore
from .evidence import COPIES, INPUTS, TOPICS
from .programs import SESSION_TIMEOUT_S
from .world import WEEK_MS


async def kill_programs(world, log):
    for _ in range(3):
        await world.sleep(0, 1.5)
        world.kill_programs(chance=0.4)


async def kill_a_broker_and_the_programs(world, log):
    """The broker hangs first, so the programs die with outputs that are sent and not yet stored."""
    machine = world.cluster[(await _some_partition(world, log, COPIES)).leader]
    machine.process.pause()
    await world.sleep(0.5, 1.2)
    world.kill_programs()
    await _restart(world, [machine])


async def cut_all_power(world, log):
    await _restart(world, world.cluster.members)


async def add_brokers(world, log):
    if len(world.cluster.brokers) < 5:
        for machine in [world.cluster.add(), world.cluster.add()]:
            machine.start()
        await world.until_whole()
        await send_request(log, Rebalance())
        world.count("brokers added")


async def add_partitions(world, log):
    """At once, and if that is refused, again when the programs have had time to finish their work."""
    [partitions] = [it.partitions for it in await log.topics() if it.name == INPUTS]
    if world.random.random() < 0.5:
        world.kill_programs(chance=0.7)
        await world.sleep(0, 2)
    for _ in range(4):
        try:
            await log.alter_topic(INPUTS, partitions=partitions + 1)
        except Rejected:
            world.count("more partitions refused")
            world.open = False
            await world.sleep(1, 3)
        else:
            world.count("partitions added")
            break
    world.open = True


async def make_inputs_again(world, log):
    async with world.programs_cut_off() as before:
        await log.delete_topic(INPUTS)
        await world.create_inputs(log)
        world.evidence.excuse(before, before | {INPUTS: []})
        world.count("topic made again")
    if world.random.random() < 0.5:  # by the time that they look again, the new topic has passed their old positions
        values = [world.new_value(b"line") for _ in range(len(before[INPUTS]) + 2)]
        for partition in range(2):
            await log.append_batch(INPUTS, [b"%s %d" % (it, partition) for it in values], partition=partition)


async def reset_a_group(world, log):
    async with world.programs_cut_off():
        await _end_programs(world)
        await log.reset_group(world.random.choice(["copy", "bill"]), INPUTS, to="earliest")
        world.evidence.invoices_may_repeat = True
        world.count("group reset")


async def back_up_and_restore(world, log):
    directory, topics = world.scratch / f"backup-{world.new_serial()}", world.random.choice([[INPUTS], list(TOPICS)])

    saved = await world.audit()
    await back_up(log, directory)
    await world.sleep(1, 4)
    async with world.programs_cut_off() as before:
        await _end_programs(world)
        for topic in topics:
            await log.delete_topic(topic)
        await restore(log, directory, topics)
        after = await world.read_all()
        if any(not set(saved[topic]) <= set(after[topic]) for topic in TOPICS):
            raise Violation("a backup has all that was stored before it began", f"{topics} were restored")
        world.evidence.excuse(before, after, outputs_come_again=True)
        world.evidence.invoices_may_repeat = True
        world.count("backup restored")


async def force_recovery(world, log):
    """A majority of an input's replicas is lost for good, with a tail that the programs have already handled."""
    cluster = world.cluster
    if len(cluster.brokers) < 3:
        return
    replicas = world.random.sample(found := (await _some_partition(world, log, INPUTS)).replicas, len(found))
    lost, behind = replicas[:2], replicas[2:]
    with cluster.network.cutting(lost, behind):
        await world.sleep(3, 6)
        async with world.programs_cut_off() as before:
            for broker in lost:
                cluster[broker].kill()
            await trio.sleep(3)
            async with world.operator() as survivors:
                await recover(survivors)
            after = await world.read_all()
            world.evidence.excuse(before, after)
            world.count("tail lost by force" if len(after[INPUTS]) < len(before[INPUTS]) else "recovered by force")
            if world.random.random() < 0.5:
                await _end_programs(world)
                async with world.operator() as survivors:  # new records get the lost positions before anyone looks
                    for it in await survivors.positions(INPUTS):
                        values = [world.new_value(b"line") for _ in range(8)]
                        await survivors.append_batch(INPUTS, values, partition=it.partition)
    for broker in lost:
        lose_disk(cluster, cluster[broker])
        cluster.point_at_others(cluster[broker])
        cluster[broker].start()


async def set_a_wrong_date(world, log):
    if len(world.cluster.brokers) >= 3:
        machine = world.cluster[(await _some_partition(world, log, INPUTS)).leader]
        machine.wall_offset_ms = world.random.choice([-4, 4]) * WEEK_MS
        await world.sleep(3, 6)
        machine.wall_offset_ms = 0
        await world.sleep(2, 3)
        world.count("wrong date")


async def put_a_directory_back(world, log):
    """Meanwhile records are stored on that broker and one other, which is then slow to come back."""
    cluster, partitions = world.cluster, (await log.status()).partitions
    replicas = (await _some_partition(world, log, INPUTS)).replicas
    if any(len(it.replicas) < 3 for it in partitions):
        return
    copied, other, behind = (cluster[n] for n in world.random.sample(replicas, 3))
    copy = Copy(copied)
    await world.sleep(1, 3)
    with cluster.network.cutting([behind.id], [other.id]):
        await world.sleep(2, 4)
        copy.put_back(cluster)
        other.kill()
    copied.start()
    await world.sleep(0, 5)
    other.start()
    world.count("directory put back")


async def _some_partition(world, log, topic):
    while True:
        with suppress(IndexError):
            return world.random.choice(
                [it for it in (await log.status()).partitions if it.topic == topic and it.leader]
            )
        await trio.sleep(0.5)


async def _restart(world, machines):
    for machine in machines:
        machine.cut_power()
    await world.sleep(0, 3)
    for machine in machines:
        machine.start()
    world.count("power cut")


async def _end_programs(world):
    """Until their groups are empty."""
    world.kill_programs()
    await trio.sleep(3 * SESSION_TIMEOUT_S)


EVENTS = [
    kill_programs,
    kill_a_broker_and_the_programs,
    cut_all_power,
    add_brokers,
    add_partitions,
    make_inputs_again,
    reset_a_group,
    back_up_and_restore,
    force_recovery,
    set_a_wrong_date,
    put_a_directory_back,
]
