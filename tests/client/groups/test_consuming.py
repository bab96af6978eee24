"""One consumer: what it hands out, and what it commits."""

import math

import pytest
import trio
from msgspec.structs import replace

from quorumlog import OutcomeUnknown, PositionOutOfRange, Rejected, TopicNotFound, Unavailable
from quorumlog.protocol.requests import CommitPositions
from tests.client.fake_cluster import lose_answer

from .virtual import Worker, drain, everything, places, until, virtual


@virtual
async def test_new_group_starts_at_the_earliest_and_the_next_run_goes_on(cluster):
    await cluster.fill(5)
    cluster.log(partition=0).start = 3
    assert sorted(await drain(cluster)) == everything(5)[3:]
    assert await drain(cluster) == []
    await cluster.fill(1)
    assert sorted(await drain(cluster)) == [(n, 5) for n in range(4)]


@pytest.mark.parametrize("way_out", ["break", "exception", "cancellation"])
@virtual
async def test_record_in_hand_stays_uncommitted_and_earlier_ones_do_not(cluster, way_out):
    await cluster.fill(5)
    seen = []
    with trio.CancelScope() as scope:
        try:
            async with cluster.consumer() as consumer:
                async for record in consumer:
                    seen.append(record)
                    if len(seen) < 8:
                        continue
                    if way_out == "break":
                        break
                    if way_out == "exception":
                        raise KeyError
                    scope.cancel()
                    await trio.sleep_forever()
        except KeyError:
            pass
    began = trio.current_time()
    assert sorted(places(seen[:7]) + await drain(cluster)) == everything(5)
    assert trio.current_time() - began < 1  # in virtual time: it left the group, and did not have to expire


@virtual
async def test_new_loop_begins_with_the_record_that_the_last_left_unless_it_was_committed(cluster):
    await cluster.fill(5)
    seen = []
    async with cluster.consumer() as consumer:
        for commit in (False, True, False):
            async for record in consumer:
                seen.append(record.position)
                if commit:
                    await consumer.commit()
                break
    assert seen == [0, 0, 1]


@virtual
async def test_progress_is_committed_in_the_background_and_not_for_each_record(cluster):
    await cluster.fill(250)
    worker = Worker(cluster, pace_s=0.001)
    await until(lambda: cluster.saved() == dict.fromkeys(range(4), 250))
    commits = len(cluster.seen(CommitPositions))
    await trio.sleep(100)
    assert len(cluster.seen(CommitPositions)) == commits < 10 and len(worker.handled) == 1000


@virtual
async def test_without_auto_commit_only_commits_count(cluster):
    await cluster.fill(5)
    async with cluster.consumer(auto_commit=False, follow=False) as consumer:
        [records] = [records async for records in consumer.batches(max_wait=math.inf)]
        await consumer.commit(next(it for it in records if (it.partition, it.position) == (2, 3)))
        await trio.sleep(5)
    assert cluster.saved() == {0: 0, 1: 0, 2: 4, 3: 0}
    async with cluster.consumer(auto_commit=False, follow=False) as consumer:
        assert len([record async for record in consumer]) == 16
        await consumer.commit()
        assert cluster.saved() == dict.fromkeys(range(4), 5)


@virtual
async def test_batch_goes_out_when_full_or_when_its_first_record_has_waited(cluster):
    async with cluster.consumer() as consumer:
        batches = consumer.batches(max_records=10, max_wait=3)
        with trio.move_on_after(60):
            await anext(batches)
            pytest.fail("there was nothing to hand out")
        await cluster.fill(3)
        began = trio.current_time()
        found = [(len(await anext(batches)), round(trio.current_time() - began)) for _ in range(2)]
    assert found == [(10, 0), (2, 3)]
    assert sum(cluster.saved().values()) == 10


@virtual
async def test_cancelled_wait_for_a_batch_loses_nothing(cluster):
    await cluster.fill(1)
    async with cluster.consumer() as consumer:
        with trio.move_on_after(5):
            await anext(consumer.batches(max_wait=60))
        await consumer.commit()
    assert sorted(await drain(cluster)) == everything(1)


@virtual
async def test_stop_ends_the_loop_after_the_record_in_hand_or_during_a_wait(cluster):
    await cluster.fill(5)
    async with cluster.consumer() as consumer:
        async for _ in consumer:
            consumer.stop()
    assert sum(cluster.saved().values()) == 1
    worker = Worker(cluster)
    await until(lambda: len(worker.handled) == 19)
    worker.consumer.stop()
    await until(lambda: worker.ended)
    assert cluster.saved() == dict.fromkeys(range(4), 5)


@virtual
async def test_position_that_retention_passed_is_an_error_unless_skipping_is_asked_for(cluster):
    assert await drain(cluster) == []  # which is enough to give the group its positions
    await cluster.fill(5)
    cluster.log(partition=2).start = 3
    expected = r"positions 0-2 of t/2 .*`quorumlog group reset g --topic t --partition 2 --to earliest`"
    with pytest.raises(PositionOutOfRange, match=expected) as caught:
        await drain(cluster, auto_commit=False)
    assert (caught.value.start, caught.value.end) == (3, 5)
    assert [at for n, at in await drain(cluster, skip_expired=True) if n == 2] == [3, 4]


@pytest.mark.parametrize("skip", [False, True])
@virtual
async def test_retention_that_overtakes_a_running_consumer_is_noticed(cluster, skip):
    cluster.create("t", 1)
    await cluster.fill(2)
    async with cluster.consumer(broker=2, skip_expired=skip) as consumer:
        seen = [await anext(consumer)]
        cluster.kill(2)
        await cluster.fill(3)
        await cluster.fill(1)
        cluster.log().start = 5
        cluster.down.clear()
        await trio.sleep(1)
        seen.append(await anext(consumer))  # what was fetched in time is not thrown away
        if skip:
            assert (await anext(consumer)).position == 5
        else:
            with pytest.raises(PositionOutOfRange, match="positions 2-4 of t/0"):
                await anext(consumer)
    assert places(seen) == [(0, 0), (0, 1)] and cluster.saved() == {0: 2}


@virtual
async def test_position_past_the_end_is_an_error_even_when_skipping(cluster):
    await cluster.fill(5)
    await drain(cluster)
    cluster.log(partition=1).end = 2
    with pytest.raises(PositionOutOfRange, match="position 5 of t/1, which ends at 2"):
        await drain(cluster, skip_expired=True)


@virtual
async def test_commit_whose_answer_is_lost_is_sent_again(cluster):
    await cluster.fill(1)
    async with cluster.consumer(auto_commit=False) as consumer:
        record = await anext(consumer)
        await trio.sleep(1)
        cluster.script(CommitPositions, lose_answer)
        await consumer.commit()
        assert cluster.saved()[record.partition] == 1


@virtual
async def test_outage_longer_than_the_timeout_ends_the_consumer_and_its_last_commit_says_so(cluster):
    await cluster.fill(5)
    with pytest.raises(OutcomeUnknown, match="may be handled again"):
        async with cluster.consumer() as consumer:
            await anext(consumer)
            cluster.rig.store.depose()
            await anext(consumer)
            await trio.sleep(31)
            with pytest.raises(Unavailable, match="group g"):
                await anext(consumer)


@virtual
async def test_cancellation_does_not_wait_out_an_outage(cluster):
    await cluster.fill(5)
    with trio.move_on_after(1) as scope:
        async with cluster.consumer(timeout=math.inf) as consumer:
            await anext(consumer), await anext(consumer)
            cluster.kill(1)
            await trio.sleep_forever()
    assert trio.current_time() < scope.deadline + 3


@virtual
async def test_wrong_use_is_named(cluster):
    await cluster.fill(1)
    async with cluster.client() as log:
        for options, error, words in [
            ({"group": ""}, Rejected, "not a group name"),
            ({"group": None}, TypeError, "must be a str"),
            ({"group": "g", "session_timeout": 0}, ValueError, "from 0.1 to 86400 seconds"),
            ({"group": "g", "session_timeout": "10"}, TypeError, "number of seconds"),
        ]:
            with pytest.raises(error, match=words):
                log.consumer("t", **options)
        for options, words in [
            ({"to": "soon"}, "to must be 'earliest'"),
            ({"to": {}}, "no position for any partition"),
            ({"to": {0: 1}, "partition": 1}, "no position for partition 1"),
        ]:
            with pytest.raises(ValueError, match=words):
                await log.reset_group("g", "t", **options)
        with pytest.raises(RuntimeError, match="enter the consumer first"):
            await anext(log.consumer("t", group="g"))
        with pytest.raises(TopicNotFound):
            async with log.consumer("missing", group="g"):
                pass
        async with log.consumer("t", group="g") as consumer:
            for options in ({"max_records": 0}, {"max_wait": -1}, {"max_wait": math.nan}):
                with pytest.raises(ValueError, match=next(iter(options))):
                    consumer.batches(**options)
            record = await anext(consumer)
            with pytest.raises(TypeError, match="not list"):
                await consumer.commit([record])
            with pytest.raises(ValueError, match="no records of u/"):
                await consumer.commit(replace(record, topic="u"))
        with pytest.raises(RuntimeError, match="consumer is closed"):
            await consumer.commit()
