"""Runs the blocking backup and restore against a simulated cluster.

Their thread and the event loop take turns, so virtual time stands still while the thread works, and a seed replays.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import outcome

from quorumlog.client.internal import send_request
from quorumlog.tools.backup.archive import reading, writing
from quorumlog.tools.backup.remote import Remote
from quorumlog.tools.backup.restore import Restoration, choose
from quorumlog.tools.backup.take import Backup


class _Client:
    def __init__(self, log):
        self.calls, self._results = SimpleQueue(), SimpleQueue()
        self._log = log

    def __getattr__(self, name):
        return partial(self._call, getattr(self._log, name))

    def send(self, request):
        return self._call(send_request, self._log, request)

    def _call(self, method, *arguments, **options):
        self.calls.put(partial(method, *arguments, **options))
        return self._results.get().unwrap()

    async def serve(self):
        while call := self.calls.get():
            self._results.put(await outcome.acapture(call))


class _Remote(Remote):
    def ask_each(self, requests, expected):
        return [self.client.send(request) for request in requests]


async def with_remote(log, work):
    """The result of `work(remote)`."""
    client = _Client(log)
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(work, _Remote(client))
        job.add_done_callback(lambda _: client.calls.put(None))
        await client.serve()
    return job.result()


async def back_up(log, directory):
    with writing(directory) as archive:
        await with_remote(log, lambda remote: Backup(remote, archive, lambda *_: None).take(prune=False))


async def restore(log, directory, topics=()):
    def work(remote):
        restoration = Restoration(remote, archive, lambda *_: None)
        restoration.run(restoration.plan(choose(archive.manifest(), topics)))

    with reading(directory) as archive:
        await with_remote(log, work)
