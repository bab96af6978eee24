"""Handlers that block the event loop. Here the clock jumps, which is all that the loop can see of one."""

import pytest
import trio

from .virtual import Worker, everything, places, until, virtual


def block(seconds):
    trio.lowlevel.current_clock().jump(seconds)


async def handle_all(cluster, block_s, **options):
    handled = []
    async with cluster.consumer(follow=False, **options) as consumer:
        async for record in consumer:
            block(block_s)
            handled.append(record)
            assert len(handled) < 100, "the same records come again and again"
            if options:
                await consumer.commit()
    return places(handled)


@pytest.mark.parametrize("block_s", [0.3, 1, 3, 5, 9])
@pytest.mark.parametrize("options", [{}, {"auto_commit": False}])
@virtual
async def test_handler_that_blocks_for_less_than_a_session_gets_each_record_once(cluster, caplog, block_s, options):
    await cluster.fill(10)
    assert sorted(await handle_all(cluster, block_s, **options)) == everything(10)
    assert cluster.saved() == dict.fromkeys(range(4), 10) and not caplog.text


@virtual
async def test_handler_that_always_blocks_for_longer_is_given_a_longer_session(cluster, caplog):
    await cluster.fill(3)
    handled = await handle_all(cluster, 15)
    assert sorted(set(handled)) == everything(3) and len(handled) == 12 + 2
    first, second = caplog.messages
    assert "group g dropped this consumer of t: its event loop was blocked" in first
    assert "its session is now 4" in second


@virtual
async def test_stalls_that_are_far_apart_leave_the_session_alone(cluster, caplog):
    Worker(cluster)
    for _ in range(2):
        await trio.sleep(200)
        block(15)
    await trio.sleep(20)
    assert len(caplog.messages) == 2 and "session is now" not in caplog.text


@virtual
async def test_member_that_was_cut_off_logs_that_it_was_dropped(cluster, caplog):
    Worker(cluster, broker=2, timeout=60)
    await until(cluster.shares)
    cluster.kill(2)
    await until(lambda: not cluster.shares())
    cluster.down.clear()
    await until(cluster.shares)
    [message] = caplog.messages
    assert "group g dropped this consumer of t: it was out of touch for over 10 s" in message
