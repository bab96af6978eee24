"""Keeps a broker's most recently used files open, so that any number of segments fits in its file limit."""

import errno
import threading
from collections import OrderedDict
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import PurePath

from .disk import Disk, File
from .tails import Tails

MAX_OPEN_FILES = 256


class CachedFile:
    """A handle on a file that the cache opens on demand. A new file under the same path gets a new handle."""

    def __init__(self, cache: "FileCache", path: PurePath) -> None:
        self.path = path
        self.name = path.name
        self.closed = False
        self.users = 0
        self.stale = False
        self._cache = cache

    def use(self) -> AbstractContextManager[File]:
        return self

    def __enter__(self) -> File:
        return self._cache.acquire(self)

    def __exit__(self, *_: object) -> None:
        self._cache.release(self)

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
        self.tails = Tails()  # readers see these as part of the files
        self._disk = disk
        self._capacity = capacity
        self._lock = threading.Lock()
        self._files: OrderedDict[CachedFile, File] = OrderedDict()  # least recently used first

    def acquire(self, cached: CachedFile) -> File:
        with self._lock:
            cached.users += 1
            if (file := self._files.get(cached)) is not None:
                self._files.move_to_end(cached)
        try:
            if file is None and not cached.closed:
                file = self._open(cached)
            # Checked after opening, since by then the path may name another file.
            if file is None or cached.closed:
                raise OSError(errno.EBADF, "the file has been closed", str(cached.path))
        except BaseException:
            self.release(cached)
            raise
        return self.tails.view(cached.path, file)

    def release(self, cached: CachedFile) -> None:
        with self._lock:
            cached.users -= 1
        if cached.stale or cached.closed:
            self.invalidate(cached)
        if len(self._files) > self._capacity:
            self._evict()

    def invalidate(self, cached: CachedFile) -> None:
        with self._lock:
            cached.stale = cached.users > 0
            file = None if cached.stale else self._files.pop(cached, None)
        if file is not None:
            file.close()

    def close(self) -> None:
        """Files that are in use close as they are released."""
        self._capacity = 0
        self._evict()

    def _open(self, cached: CachedFile) -> File:
        opened = self._disk.open(cached.path)
        with self._lock:
            file = self._files.setdefault(cached, opened)
        if file is not opened:
            opened.close()
        return file

    def _evict(self) -> None:
        with self._lock:
            unused = (cached for cached in self._files if not cached.users)
            oldest = list(islice(unused, max(0, len(self._files) - self._capacity)))
            files = [self._files.pop(cached) for cached in oldest]
        for file in files:
            file.close()
