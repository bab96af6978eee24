"""Members of one group, which join, dawdle, commit, leave, vanish, and are cut off and come back."""

from collections import defaultdict
from contextlib import suppress

import trio

from quorumlog import GroupNotFound, OutcomeUnknown, PartitionLost, PositionOutOfRange, Rejected, Unavailable
from quorumlog.runtime.wakeup import Wakeup
from tests.simulation.checks.member import MemberWatch
from tests.simulation.checks.violation import Violation

GROUP = "workers"


async def member(world, log):
    """One that shares a client with other workloads, and leaves or is cancelled."""
    with trio.move_on_after(world.timeouts_s(2, 20)):
        await _belong(world, log, _some_session_s(world))


async def unlucky_member(world, _):
    """One on a host of its own, which is cut off for about a session or for good, most often with a record in hand."""
    cluster, session_s = world.cluster, _some_session_s(world)
    host = f"member{len(cluster.clients) + 1}"
    async with cluster.client(name=host, timeout=20 * cluster.timeout_s) as log, trio.open_nursery() as tasks:
        handed = Wakeup()
        tasks.start_soon(_belong, world, log, session_s, handed.notify)
        with trio.move_on_after(world.timeouts_s(0.5, 5)):
            for _ in range(world.random.randint(1, 2)):
                await handed.wait()
        if world.chance(0.3):
            cluster.network.cut([host], cluster.brokers)
            cluster.trace.count("member vanished", host)
            tasks.cancel_scope.cancel()
        else:
            world.note("member cut off", host)
            with cluster.network.cutting([host], cluster.brokers):
                await trio.sleep(session_s * world.random.uniform(0.5, 2.5))


async def late_member(world):
    """One that is cut off for two sessions with a record in hand, and then commits it."""
    cluster, topic = world.cluster, world.topics[0]
    host, watch = f"member{len(cluster.clients) + 1}", _watch(world, topic)
    options = {"auto_commit": False, "session_timeout": cluster.timeout_s, "skip_expired": True}
    with suppress(Unavailable, OutcomeUnknown):
        async with (
            cluster.client(name=host, timeout=20 * cluster.timeout_s) as log,
            log.consumer(topic.name, group=GROUP, follow=True, **options) as consumer,
        ):
            async for record in consumer:
                watch.note_handed(record)
                watch.note_handled(record)
                with cluster.network.cutting([host], cluster.brokers):
                    await world.sleep(2, 2.5)
                await _commit(world, consumer, watch, record)
                return


async def describe(world, log):
    with suppress(Unavailable):
        await checked_describe(world, log)


async def checked_describe(world, log):
    group, topics = history_of(world), {topic.name: topic for topic in world.topics}
    floors = {partition: saved[-1] for partition, saved in group.saved.items() if saved}
    shown = {}
    with suppress(GroupNotFound):
        for each in (await log.describe_group(GROUP)).partitions:
            shown[world.ledger(topics[each.topic], each.partition).partition] = each.position
    for partition, floor in floors.items():
        if (position := shown.get(partition)) not in group.saved[partition] or position < floor:
            raise Violation("an acknowledged commit survives", f"{partition} is shown at {position}, after {floor}")


async def drain(world, log, topic):
    """Handle all that this member is given, up to the end."""
    watch = _watch(world, topic)
    async with log.consumer(topic.name, group=GROUP, follow=False, skip_expired=True) as consumer:
        async for record in consumer:
            watch.note_handed(record)
            watch.note_handled(record)


def history_of(world):
    group = world.cluster.referee.groups.histories[GROUP]
    if group.handled is None:
        group.handled = defaultdict(set)
    return group


def _some_session_s(world):
    return world.cluster.timeout_s * world.random.choice([1, 1, 2, 4])


def _watch(world, topic):
    ledgers = [world.ledger(topic, number) for number in range(topic.partitions)]
    return MemberWatch(world.history, history_of(world), ledgers, world.cluster.trace)


async def _belong(world, log, session_s, on_handed=lambda: None):
    topic = world.topics[0] if world.chance(0.8) else world.random.choice(world.topics)
    watch, auto_commit, skip_expired = _watch(world, topic), world.chance(0.5), world.chance(0.8)
    options = {"auto_commit": auto_commit, "session_timeout": session_s, "skip_expired": skip_expired}
    try:
        async with log.consumer(topic.name, group=GROUP, follow=world.chance(0.9), **options) as consumer:
            with trio.move_on_after(world.timeouts_s(2, 15)):
                await _consume(world, consumer, watch, on_handed, commit_chance=0.1 if auto_commit else 0.6)
        world.cluster.trace.count("member left")
    except (Unavailable, OutcomeUnknown):
        world.cluster.trace.count("member gave up")
    except Rejected as error:
        if "since a producer failed" not in str(error):  # other workloads' producers share its client
            raise
        world.cluster.trace.count("member gave up")
    except PositionOutOfRange as error:
        if skip_expired or not any(
            0 < error.start <= world.ledger(topic, n).start_position for n in range(topic.partitions)
        ):
            raise Violation("retained records can be read", f"a member was told: {error}") from error


async def _consume(world, consumer, watch, on_handed, commit_chance):
    batched = world.chance(0.5)
    async for given in consumer.batches(world.random.choice([2, 8]), world.timeouts_s(0, 0.2)) if batched else consumer:
        records = given if batched else [given]
        for record in records:
            watch.note_handed(record)
        on_handed()
        for record in records:
            if world.chance(0.02):
                return  # the handler has failed, so this record is not done
            if world.chance(0.15):
                await world.sleep(0, world.random.choice([0.2, 0.2, 3]))
            watch.note_handled(record)
            if world.chance(commit_chance / 6):
                await _commit(world, consumer, watch, record)
        if world.chance(commit_chance):
            await _commit(world, consumer, watch)


async def _commit(world, consumer, watch, record=None):
    try:
        await consumer.commit(record)
    except PartitionLost:
        watch.note_lost()
        world.cluster.trace.count("partition lost")
    else:
        watch.check_committed(record)
        world.cluster.trace.count("commit acknowledged")
