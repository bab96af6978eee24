"""Keeps a broker's most recently used files open, so that any number of segments fits in its file limit."""

import errno
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import PurePath

from .disk import Disk, File

MAX_OPEN_FILES = 256


class CachedFile:
    """A handle on a file that the cache opens on demand. A new file under the same path gets a new handle."""

    def __init__(self, cache: "FileCache", path: PurePath) -> None:
        self.path = path
        self.closed = False
        self.users = 0
        self.stale = False
        self._cache = cache

    def use(self) -> AbstractContextManager[File]:
        return self._cache.use(self)

    def reopen(self) -> None:
        """The path may name another file by now, so open it afresh once nobody is using this one."""
        self._cache.invalidate(self)

    def close(self) -> None:
        """Current users may finish, and new ones get EBADF."""
        self.closed = True
        self._cache.invalidate(self)


class FileCache:
    """Thread-safe. A file in use is never closed, and the lock is never held over a call to the disk."""

    def __init__(self, disk: Disk, capacity: int = MAX_OPEN_FILES) -> None:
        self._disk = disk
        self._capacity = capacity
        self._lock = threading.Lock()
        self._busy: dict[CachedFile, File] = {}
        self._idle: OrderedDict[CachedFile, File] = OrderedDict()  # least recently used first

    @contextmanager
    def use(self, cached: CachedFile) -> Iterator[File]:
        with self._lock:
            cached.users += 1
            if cached in self._idle:
                self._busy[cached] = self._idle.pop(cached)
            file = self._busy.get(cached)
        try:
            if file is None and not cached.closed:
                file = self._open(cached)
            # Checked after opening, since by then the path may name another file.
            if file is None or cached.closed:
                raise OSError(errno.EBADF, "the file has been closed", str(cached.path))
            yield file
        finally:
            self._release(cached)

    def invalidate(self, cached: CachedFile) -> None:
        with self._lock:
            cached.stale = cached.users > 0
            file = self._idle.pop(cached, None)
        if file is not None:
            file.close()

    def close(self) -> None:
        """Files that are in use close as they are released."""
        with self._lock:
            self._capacity = 0
            files = self._evict()
        for file in files:
            file.close()

    def _open(self, cached: CachedFile) -> File:
        opened = self._disk.open(cached.path)
        with self._lock:
            file = self._busy.setdefault(cached, opened)
        if file is not opened:
            opened.close()
        return file

    def _release(self, cached: CachedFile) -> None:
        unwanted = []
        with self._lock:
            cached.users -= 1
            if cached.users == 0 and cached in self._busy:
                file = self._busy.pop(cached)
                if cached.closed or cached.stale:
                    cached.stale = False
                    unwanted.append(file)
                else:
                    self._idle[cached] = file
            unwanted += self._evict()
        for file in unwanted:
            file.close()

    def _evict(self) -> list[File]:
        evicted = []
        while self._idle and len(self._idle) + len(self._busy) > self._capacity:
            evicted.append(self._idle.popitem(last=False)[1])
        return evicted
