"""The real disk: POSIX files, jobs on threads, and the lock that keeps two brokers out of one directory."""

import fcntl
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import TypeVar

import trio
from outcome import Outcome

from .journal.errors import StorageError
from .meters import METERS

MAX_RUNNING_JOBS = 64

T = TypeVar("T")

if sys.platform == "darwin":

    def _sync_file(descriptor: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # there, fsync stops at the drive's cache

    _sync_directory = _sync_file
else:
    _sync_file = os.fdatasync
    _sync_directory = os.fsync


class LocalFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        while len(data) < size and (more := os.pread(self._descriptor, size - len(data), offset + len(data))):
            data += more
        return data

    def write(self, offset: int, data: bytes | bytearray) -> None:
        written = os.pwrite(self._descriptor, data, offset)
        while written < len(data):
            written += os.pwrite(self._descriptor, memoryview(data)[written:], offset + written)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        began_s = time.monotonic()
        _sync_file(self._descriptor)
        METERS.fsyncs.add(time.monotonic() - began_s)

    def close(self) -> None:
        # The number is soon another file's, so a late call must fail and not reach that one.
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class LocalDisk:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._queued: deque[Callable[[], None]] = deque()

    def submit(self, job: Callable[[], T], done: Callable[[Outcome[T]], None]) -> None:
        deliver = partial(self._deliver, trio.lowlevel.current_trio_token(), done)
        with self._lock:
            if self._running == MAX_RUNNING_JOBS:
                self._queued.append(partial(trio.lowlevel.start_thread_soon, job, deliver))
                return
            self._running += 1
        trio.lowlevel.start_thread_soon(job, deliver)

    def open(self, path: PurePath, *, create: bool = False) -> LocalFile:
        return LocalFile(os.open(path, os.O_RDWR | (os.O_CREAT | os.O_TRUNC if create else 0), 0o666))

    def names(self, directory: PurePath) -> list[str]:
        return sorted(os.listdir(directory))

    def make_directory(self, path: PurePath) -> None:
        Path(path).mkdir(exist_ok=True)

    def sync_directory(self, path: PurePath) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _sync_directory(descriptor)
        finally:
            os.close(descriptor)

    def rename(self, source: PurePath, target: PurePath) -> None:
        os.replace(source, target)

    def remove(self, path: PurePath) -> None:
        os.remove(path)

    def remove_directory(self, path: PurePath) -> None:
        os.rmdir(path)

    def _deliver(self, token: trio.lowlevel.TrioToken, done: Callable[[Outcome[T]], None], result: Outcome[T]) -> None:
        """Runs on the job's thread, which starts the next job without waiting for the event loop."""
        with self._lock:
            start_next = self._queued.popleft() if self._queued else None
            if start_next is None:
                self._running -= 1
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(done, result)
        if start_next is not None:
            start_next()


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Make the data directory if need be, and hold it. The lock ends with the process, however that ends."""
    with ExitStack() as held:
        try:
            _make_durably(path.absolute())
            fcntl.flock(held.enter_context((path / "lock").open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StorageError(f"{path} is in use by another broker: stop it, or choose another directory") from None
        except (FileExistsError, NotADirectoryError):
            raise StorageError(f"{path} is not a directory, or lies under a file: choose another path") from None
        except OSError as error:
            raise StorageError(
                f"{path} is not writable ({error.strerror}): check its permissions and disk, or choose another"
            ) from error
        yield


def _make_durably(path: Path) -> None:
    if not path.is_dir():
        _make_durably(path.parent)
        disk = LocalDisk()
        disk.make_directory(path)
        disk.sync_directory(path.parent)
