"""Power cuts and kills at the moments at which other brokers have lost records."""

from itertools import count

import pytest
import trio

from tests.simulation.cluster import simulated

from .support import CALM, others, record_elections, writing


def cut_all_power(cluster):
    for machine in cluster.machines:
        machine.cut_power()


async def cut_power_just_after_acks(cluster):
    async with writing(cluster) as writer:
        for _ in range(4):
            await writer.write(2000)
            cut_all_power(cluster)
            await cluster.start()


@simulated(raft=CALM)
async def test_power_cut_of_every_broker_just_after_an_ack_loses_nothing(cluster):
    await cut_power_just_after_acks(cluster)


@simulated(raft=CALM, brokers=1)
async def test_power_cut_of_a_lone_broker_just_after_an_ack_loses_nothing(cluster):
    await cut_power_just_after_acks(cluster)


@simulated(raft=CALM)
async def test_new_segment_keeps_its_name_through_a_power_cut_after_its_first_ack(cluster):
    async with writing(cluster, segment_bytes=1024) as writer:
        await writer.write(1024)
        for _ in range(4):
            ack = await writer.write(1024)
            replicas = cluster.replicas(writer.partition)
            entry = replicas[cluster.leader(writer.partition)].raft.log.cached[-1]
            assert (entry.opens_segment, entry.lowest_position) == (True, ack.position)
            cut_all_power(cluster)
            kept = [
                n for n, it in replicas.items() if it.journal.path / f"{entry.index:020}.log" in cluster[n].disk.files()
            ]
            assert len(kept) >= 2
            await cluster.start()


@simulated(raft=CALM)
async def test_terms_never_fall_and_new_writes_stay_when_two_restart_before_the_third(cluster):
    async with writing(cluster) as writer:
        elections = record_elections(cluster, writer.partition)
        for _ in range(3):
            await writer.write()
            cluster[cluster.leader(writer.partition)].kill()
            await writer.write()
            await cluster.start()
        last_leader = await writer.settled()
        terms = {n: replica.raft.context.term for n, replica in cluster.replicas(writer.partition).items()}
        assert min(terms.values()) > 3
        for machine in cluster.machines:
            machine.kill()
        for broker in others(cluster, last_leader):
            cluster[broker].start()
        await writer.write()
        assert elections[-1][1] > max(terms.values())
        with cluster.isolating(last_leader):  # so that the term is its own memory's
            cluster[last_leader].start()
            returned = await cluster.until(lambda: cluster.replicas(writer.partition).get(last_leader))
            assert returned.raft.context.term == terms[last_leader]
        await writer.settled()
        await writer.write()
    won_terms = [term for _, term in elections]
    assert won_terms == sorted(set(won_terms))


def files_of(cluster, replica, suffix):
    files = cluster[replica.me.broker].disk.files(replica.journal.path)
    return {path: contents for path, contents in files.items() if path.suffix == suffix}


async def leave_a_tail(cluster, writer, spoil):
    """A follower dies, and its disk has a spoilt copy of an entry that it never acknowledged."""
    leader = await writer.settled()
    replicas = cluster.replicas(writer.partition)
    follower = replicas[others(cluster, leader)[0]]
    machine = cluster[follower.me.broker]
    machine.kill()
    path, own = max(files_of(cluster, follower, ".log").items())
    await writer.write()
    await cluster.until(lambda: not replicas[leader].raft.log.writing)
    whole = max(files_of(cluster, replicas[leader], ".log").items())[1]
    assert whole.startswith(own) and whole != own
    spoilt = spoil(whole[len(own) :])
    machine.disk.overwrite(path, own + (spoilt or b""))
    return follower, spoilt is not None


async def require_unaided_start(cluster, writer, before):
    """As the member that it was, with all that it had, before any other broker can help."""
    broker = before.me.broker
    with cluster.isolating(broker):
        cluster[broker].start()
        after = await cluster.until(lambda: cluster.replicas(writer.partition).get(broker))
        assert (after.me, after.raft.log.last_index) == (before.me, before.raft.log.last_index)


@pytest.mark.thorough
@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut", "zeroed"])
@simulated(raft=CALM, limit_s=3000)
async def test_broker_starts_unaided_on_an_unacknowledged_tail_that_is_torn_at_any_byte(cluster, filler):
    async with writing(cluster) as writer:
        await writer.write()
        for offset in count(1):

            def tear(tail, offset=offset):
                torn = tail[:offset] + filler * (len(tail) - offset)
                return None if torn == tail else torn

            follower, torn = await leave_a_tail(cluster, writer, tear)
            await require_unaided_start(cluster, writer, follower)
            if not torn:
                break
        assert offset > 60


@simulated(raft=CALM)
async def test_broker_starts_unaided_without_its_indexes_and_with_an_empty_last_segment(cluster):
    async with writing(cluster, segment_bytes=1024) as writer:
        for _ in range(3):
            await writer.write(1024)
        replica = cluster.replicas(writer.partition)[await writer.settled()]
        machine = cluster[replica.me.broker]
        machine.kill()
        indexes = files_of(cluster, replica, ".index")
        assert len(indexes) >= 2
        for path in indexes:
            machine.disk.remove(path)
        machine.disk.open(replica.journal.path / f"{replica.raft.log.last_index + 1:020}.log", create=True).close()
        await require_unaided_start(cluster, writer, replica)
        await writer.write(1024)


@simulated(raft=CALM)
async def crash_within_an_install(cluster, crash, nth, outcomes):
    async with writing(cluster, retention_bytes=1, segment_bytes=1024) as writer:
        await writer.write()
        leader = await writer.settled()
        logs = {broker: replica.raft.log for broker, replica in cluster.replicas(writer.partition).items()}
        machine = cluster[others(cluster, leader)[0]]
        machine.kill()
        old = logs[machine.id].start_index, logs[machine.id].last_index
        while logs[leader].start_index <= old[1]:
            await writer.write(1024)
        await trio.sleep(1)
        at_install = cluster.trace.listeners["snapshot install"]
        at_install.append(lambda *_: machine.crash_in_job(nth, getattr(machine, crash)))
        machine.start()
        await cluster.until(lambda: not machine.up)
        at_install.clear()
        with cluster.isolating(machine.id):
            machine.start()
            log = (await cluster.until(lambda: cluster.replicas(writer.partition).get(machine.id))).raft.log
            if (log.start_index, log.last_index) != old:
                assert log.start_index == logs[leader].start_index
            outcomes.append(
                "old" if log.last_index == old[1] else "new" if log.last_index == log.start_index else "past"
            )


@pytest.mark.thorough
@pytest.mark.parametrize("crash", ["cut_power", "kill"])
def test_crash_at_each_file_operation_of_a_snapshot_install_leaves_the_old_state_or_the_new(crash):
    outcomes = []
    while "past" not in outcomes:
        crash_within_an_install(crash=crash, nth=len(outcomes) + 1, outcomes=outcomes)
    assert set(outcomes) == {"old", "new", "past"}
