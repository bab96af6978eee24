"""The real disk: POSIX files, jobs on threads, and the lock that keeps two brokers out of one directory."""

import errno
import fcntl
import os
import shutil
import sys
import tempfile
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

from quorumlog.runtime.metrics import METRICS

from .disk import Held
from .errors import StorageError
from .names import LOCK
from .permissions import DIRECTORY_MODE, FILE_MODE, tighten

MAX_RUNNING_JOBS = 64
HUNG_AFTER_S = 1.0  # a job that has run this long no longer counts against the limit

T = TypeVar("T")

if sys.platform == "darwin":

    def _sync_file(descriptor: int) -> None:
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # there, fsync stops at the drive's cache
        except OSError as error:
            # A network share has no such call. After any other failure, an fsync could pass with the data dropped.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL):
                raise
            os.fsync(descriptor)

    def _allocate(descriptor: int, offset: int, size: int) -> None:
        os.pwrite(descriptor, bytes(size), offset)

    _sync_directory = _sync_file
else:
    _sync_file = os.fdatasync
    _sync_directory = os.fsync
    _allocate = os.posix_fallocate


class LocalFile:
    """A File on a POSIX descriptor. Reads and writes name their offset, so threads can share it."""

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
        METRICS.fsyncs.add(time.monotonic() - began_s)

    def close(self) -> None:
        # The kernel reuses descriptor numbers. A late call must fail, and not reach another file.
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class LocalDisk:
    """A Disk that runs each job on a thread, up to MAX_RUNNING_JOBS at once, and queues the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[object, float] = {}  # when each began, oldest first
        self._queued: deque[Callable[[object], None]] = deque()
        self._watching = False

    def submit(self, job: Callable[[], T], done: Callable[[Outcome[T]], None]) -> None:
        token = trio.lowlevel.current_trio_token()
        self._queued.append(lambda key: trio.lowlevel.start_thread_soon(job, partial(self._deliver, token, done, key)))
        self._start_queued()

    def open(self, path: PurePath, *, create: bool = False) -> LocalFile:
        return LocalFile(os.open(path, os.O_RDWR | (os.O_CREAT | os.O_TRUNC if create else 0), FILE_MODE))

    def names(self, directory: PurePath) -> list[str]:
        return sorted(os.listdir(directory))

    def make_directory(self, path: PurePath) -> None:
        Path(path).mkdir(DIRECTORY_MODE, exist_ok=True)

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

    def evict(self, path: PurePath) -> None:
        if sys.platform != "darwin":  # which has no such call
            with suppress(OSError), open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def space(self, directory: PurePath) -> tuple[int, int]:
        usage = shutil.disk_usage(directory)
        return usage.free, usage.total

    def hold(self, directory: PurePath, size_bytes: int) -> Held:
        with ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile(dir=directory))
            _allocate(file.fileno(), 0, size_bytes)
            return cleanup.pop_all()

    def _start_queued(self) -> None:
        while self._queued:
            with self._lock:
                if not self._queued:
                    return
                if len(self._running) >= MAX_RUNNING_JOBS:
                    if not self._watching:
                        self._watching = True
                        threading.Thread(target=self._watch, daemon=True).start()
                    return
                start, key = self._queued.popleft(), object()
                self._running[key] = time.monotonic()
            start(key)

    def _watch(self) -> None:
        """While jobs are queued, stop counting those that hang, so that one bad file cannot stall every replica.

        The threads stay bounded, since each replica has only a few jobs under way.
        """
        time.sleep(HUNG_AFTER_S / 4)
        with self._lock:
            hung_before_s = time.monotonic() - HUNG_AFTER_S
            self._running = {key: began_s for key, began_s in self._running.items() if began_s > hung_before_s}
            self._watching = False
        self._start_queued()

    def _deliver(
        self, token: trio.lowlevel.TrioToken, done: Callable[[Outcome[T]], None], key: object, result: Outcome[T]
    ) -> None:
        """Runs on the job's thread, which starts the next job without waiting for the event loop."""
        with self._lock:
            self._running.pop(key, None)
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(done, result)
        self._start_queued()


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the data directory if need be, lock it and make it private. The kernel unlocks it if the process dies."""
    with ExitStack() as held:
        try:
            _make_durably(path.absolute())
            fcntl.flock(held.enter_context((path / LOCK).open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            tighten(path)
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
