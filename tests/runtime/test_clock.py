import trio
from trio.testing import MockClock

from quorumlog.runtime.clock import Clock


def test_cancelled_alarms_leave_the_heap_and_the_others_ring_on_time():
    async def main():
        clock, rung = Clock(), []
        async with trio.open_nursery() as tasks:
            tasks.start_soon(clock.run)
            clock.call_at(100, lambda: rung.append(clock.now()))
            first = clock.call_at(1, lambda: rung.append("cancelled"))
            await trio.sleep(0.5)
            first.cancel()
            for _ in range(10_000):
                clock.call_at(3600, lambda: rung.append("cancelled")).cancel()
            assert len(clock._alarms) < 50
            await trio.sleep(4000)
            tasks.cancel_scope.cancel()
        assert rung == [100]

    trio.run(main, clock=MockClock(autojump_threshold=0))
