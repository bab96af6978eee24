"""The way from the HTTP thread to a broker's event loop."""

import threading

import pytest
import trio

from quorumlog import Unavailable
from quorumlog.gateway.monitoring import monitor as module
from quorumlog.gateway.monitoring.metrics import Metric
from quorumlog.gateway.monitoring.monitor import Monitor


def watching(monitor, main):
    async def run():
        async with trio.open_nursery() as tasks:
            tasks.start_soon(monitor.run)
            await trio.sleep(0.001)
            await main(tasks)
            tasks.cancel_scope.cancel()

    trio.run(run)


def test_long_scrape_is_read_on_the_watched_loop_and_lets_it_run():
    turns, threads = 0, set()

    def samples():
        for _ in range(10_000):
            threads.add(threading.current_thread())
            yield Metric.CONNECTIONS, (), turns

    async def take_turns():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    async def main(tasks):
        tasks.start_soon(take_turns)
        scraped = await trio.to_thread.run_sync(trio.run, monitor.samples)
        assert len(scraped) == 10_000 and len({value for *_, value in scraped}) >= 10

    monitor = Monitor(lambda: None, samples)
    watching(monitor, main)
    assert threads == {threading.current_thread()}


def test_loop_that_hangs_is_unhealthy_and_logged(monkeypatch, caplog):
    monkeypatch.setattr(module, "LOOP_MAX_WAIT_S", 0.15)
    monkeypatch.setattr(module, "_LOGGED_STALL_S", 0.04)

    def probe():
        with pytest.raises(Unavailable, match="has not answered"):
            trio.run(monitor.check_health)

    async def main(_):
        thread = threading.Thread(target=probe)
        thread.start()
        thread.join()  # which is the hang
        await trio.sleep(0.01)
        monkeypatch.setattr(module, "LOOP_MAX_WAIT_S", 90)
        await trio.to_thread.run_sync(trio.run, monitor.check_health)

    monitor = Monitor(lambda: None, list)
    watching(monitor, main)
    assert "the event loop stalled" in caplog.text
