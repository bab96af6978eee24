"""Sends Ctrl-C to a trio program at one of its function calls after another: `ctrl_c.py SERVER TOPIC STRIDE`.

trio raises KeyboardInterrupt wherever a task happens to be, unless that code is protected.
"""

import gc
import itertools
import signal
import sys

import trio

from quorumlog import AsyncClient, Client

server, topic, stride = sys.argv[1:]


async def program(group, arm):
    async with AsyncClient(server) as log, log.producer(topic) as out, log.consumer(topic, group=group) as consumer:
        await anext(consumer)
        await anext(consumer)
        arm()
        await out.send("sent")
        await log.append_batch(topic, ["appended"])
        [_ async for _ in log.read(topic, limit=2)]
        await log.positions(topic)
        sys.setprofile(None)


def interrupted_at(call, group):
    calls = itertools.count()

    def count(frame, event, _):
        if event == "call" and next(calls) == call:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        trio.run(program, group, lambda: sys.setprofile(count))
    except KeyboardInterrupt:
        gc.collect(0)
        return True
    assert next(calls) <= call, f"Ctrl-C at call {call} was lost"
    return False


signal.signal(signal.SIGINT, signal.default_int_handler)
gc.disable()  # or it would finalize an earlier run's objects in a later one, where Python drops any exception
with Client(server) as observer:
    for call in itertools.count(0, int(stride)):
        if not interrupted_at(call, group := f"{topic}-{call}"):
            break
        status = observer.describe_group(group)
        assert (status.members, status.partitions[0].position) == ([], 1), f"after Ctrl-C at call {call}: {status}"
print(call // int(stride))
