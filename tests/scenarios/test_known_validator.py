"""The cluster knows its validator: a broker without it takes no appends, and a rolling restart can change it."""

import pytest
import trio

from quorumlog import Rejected, Unavailable, ValidationResult
from tests.simulation.cluster import Shape, SimulatedCluster, simulated


def refusing(word):
    def check(batch):
        bad = any(record.value.startswith(word) for record in batch.records())
        return ValidationResult.error("no good") if bad else ValidationResult.OK

    return check


VALIDATORS = {"checks:old": refusing(b"bad"), "checks:new": refusing(b"worse"), "none": None, None: None}


def give(machine, name):
    machine.settings = machine.settings.model_copy(update={"validator": name})
    machine.validator = VALIDATORS[name]


async def restart(cluster, broker, name):
    cluster[broker].stop()
    await cluster.until(lambda: not cluster[broker].up)
    give(cluster[broker], name)
    await cluster.start()
    await trio.sleep(2)


async def problems(log):
    return [(it.kind, it.severity, it.broker) for it in (await log.status()).problems if "validator" in it.kind]


def started_with(*names):
    """As `simulated`, with a validator for each broker, and a client whose topic has a partition on each alone."""

    def decorate(test):
        async def main(cluster):
            for machine, name in zip(cluster.machines, names, strict=True):
                give(machine, name)
            await cluster.start()
            async with cluster.client(timeout=5) as log:
                await log.create_topic("t", partitions=len(names), replicas=1)
                await test(cluster, log)

        def run():
            SimulatedCluster(Shape(brokers=len(names)), verbose=True).run(main)

        return run

    return decorate


async def fates(cluster, log, word):
    """What becomes of a record that starts with this word, at each broker."""
    found = {}
    for each in (await log.status()).partitions:
        try:
            await log.append("t", word + b" %f" % cluster.now_s, partition=each.partition)
        except (Rejected, Unavailable) as error:
            found[each.replicas[0]] = type(error)
        else:
            found[each.replicas[0]] = "stored"
    return [found[broker] for broker in sorted(found)]


@pytest.mark.parametrize("name", [None, "checks:new"])
@simulated(brokers=1, validator=VALIDATORS["checks:old"])
async def test_broker_that_joins_without_the_validator_takes_no_appends_until_it_has_it(cluster, name):
    give(cluster.add(), name)
    await cluster.start()
    async with cluster.client(timeout=5) as log:
        await log.create_topic("t", partitions=2, replicas=1)
        await trio.sleep(2)
        assert await fates(cluster, log, b"bad") == [Rejected, Unavailable]
        [problem] = [it for it in (await log.status()).problems if it.kind == "validator_missing"]
        assert (problem.severity, problem.broker) == ("critical", 2)
        assert "broker 2 takes no appends" in problem.message and "refusing.<locals>.check" in problem.cure
        cluster[2].settings = cluster[2].settings.model_copy(update={"validator": None})
        cluster[2].validator = VALIDATORS["checks:old"]
        cluster[2].kill()
        await cluster.start()
        await trio.sleep(2)
        assert await fates(cluster, log, b"bad") == [Rejected, Rejected]
        assert await problems(log) == []


@started_with("checks:old", None, None)
async def test_founder_without_the_validator_takes_no_appends_from_the_first_moment(cluster, log):
    assert await fates(cluster, log, b"bad") == [Rejected, Unavailable, Unavailable]


@simulated(brokers=3, validator=VALIDATORS["checks:old"], priorities=(9, 0, 0))
async def test_broker_without_the_validator_leaves_the_leadership_to_others(cluster):
    async with cluster.client(timeout=5) as log:
        await log.create_topic("t", partitions=3)
        await restart(cluster, 1, None)
        await trio.sleep(20)
        assert all(each.leader in (2, 3) for each in (await log.status()).partitions)
        assert await problems(log) == [("validator_missing", "warning", 1)]
        for partition in range(3):
            await log.append("t", b"good %d" % partition, partition=partition)


@started_with("checks:old", "checks:old")
async def test_validator_is_remembered_when_every_broker_starts_without_it(cluster, log):
    await trio.sleep(1)
    for machine in cluster.machines:
        machine.cut_power()
        give(machine, None)
    await cluster.start()
    await trio.sleep(2)
    assert await fates(cluster, log, b"bad") == [Unavailable, Unavailable]


@pytest.mark.thorough
@started_with(None, None, None)
async def test_rolling_restarts_add_change_and_remove_it_while_every_partition_takes_appends(cluster, log):
    await trio.sleep(1)
    for name, of_bad, of_worse in [
        ("checks:old", Rejected, "stored"),
        ("checks:new", "stored", Rejected),
        ("none", "stored", "stored"),
        (None, "stored", "stored"),
    ]:
        for broker in cluster.brokers:
            await restart(cluster, broker, name)
            assert await fates(cluster, log, b"good") == ["stored"] * 3
            differ = name is not None and broker < 3
            assert [kind for kind, *_ in await problems(log)] == ["validators_differ"] * differ
        assert await fates(cluster, log, b"bad") == [of_bad] * 3
        assert await fates(cluster, log, b"worse") == [of_worse] * 3


@started_with(None, None)
async def test_broker_that_the_rolling_restart_forgets_to_give_it_takes_no_appends(cluster, log):
    await trio.sleep(1)
    await restart(cluster, 1, "checks:old")
    await restart(cluster, 2, None)
    assert await fates(cluster, log, b"bad") == [Rejected, Unavailable]
