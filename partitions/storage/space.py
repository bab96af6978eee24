"""Keeps some of the disk free, so that a broker that has no room for records can still vote, read and delete."""

import math
from contextlib import suppress
from pathlib import PurePath

from quorumlog.protocol.limits import MIB
from quorumlog.runtime.wakeup import Wakeup

from .disk import Disk, Held, run_job

_MAX_DEFAULT_RESERVE_BYTES = 256 * MIB
_DEFAULT_RESERVE_SHARE = 20  # one part in this many of the file system
_MAX_BALLAST_BYTES = 32 * MIB


class Space:
    """Estimates the free space: `measure` asks the disk, and each admitted write is subtracted until the next time.

    Another program can fill the disk at any moment. So while there is room, some is held in a ballast file, which is
    freed when space runs short.
    """

    def __init__(self, disk: Disk, path: PurePath, reserve_bytes: int | None) -> None:
        self.short = False
        self.free_bytes = math.inf
        self.reserve_bytes = reserve_bytes or 0
        self.short_peers: set[int] = set()  # other brokers that are short of space
        self.spent = Wakeup()  # notified when the estimate reaches the reserve, to ask for a `measure`
        self._disk = disk
        self._path = path
        self._automatic = reserve_bytes is None
        self._ballast: Held | None = None
        self._spare_bytes = 0.0

    def take(self, size_bytes: int) -> bool:
        """Whether a leader has room for new records. If so, they are counted."""
        if self.short:
            return False
        if self.free_bytes < self.reserve_bytes:
            self.spent.notify()
            return False
        self.free_bytes -= size_bytes
        return True

    def take_as_follower(self, size_bytes: int) -> bool:
        """Whether a follower has room for entries. It may use half of the reserve, or of what is left when short.

        The entry that frees space, a trim or a deletion, may be behind these in the log.
        """
        if not self.short:
            if self.free_bytes < self.reserve_bytes:
                self.spent.notify()
            fits = self.free_bytes >= self.reserve_bytes / 2
        elif fits := size_bytes <= min(self._spare_bytes, self.free_bytes / 2):
            self._spare_bytes -= size_bytes
        self.free_bytes -= size_bytes * fits
        return fits

    async def measure(self) -> None:
        self.free_bytes, short = await run_job(self._disk, self._measure)
        if short:
            self._spare_bytes = self._spare_bytes if self.short else self.free_bytes / 2
            # A follower may also use space freed during the shortage, to reach the trim entry that frees more.
            self._spare_bytes = max(self._spare_bytes, self.free_bytes - self.reserve_bytes / 2)
        self.short = short

    def close(self) -> None:
        ballast, self._ballast = self._ballast, None
        if ballast is not None:
            ballast.close()

    def describe(self) -> str:
        free, needed = max(self.free_bytes, 0) / MIB, self._needed_bytes / MIB
        return f"{self._path} has {free:,.1f} MiB free, and needs {needed:,.1f} MiB (see disk_reserve_mib)"

    @property
    def _ballast_bytes(self) -> int:
        return min(self.reserve_bytes // 2, _MAX_BALLAST_BYTES)

    @property
    def _needed_bytes(self) -> int:
        """With no ballast it asks for more, so that freeing the ballast does not itself end the shortage."""
        return self.reserve_bytes + (self._ballast_bytes * 3 // 2 if self._ballast is None else 0)

    def _measure(self) -> tuple[int, bool]:
        free_bytes, size_bytes = self._disk.space(self._path)
        if self._automatic:
            self.reserve_bytes = min(size_bytes // _DEFAULT_RESERVE_SHARE, _MAX_DEFAULT_RESERVE_BYTES)
        short, ballast_bytes = free_bytes < self._needed_bytes, self._ballast_bytes
        if short and self._ballast is not None:
            self.close()
            free_bytes = self._disk.space(self._path)[0]
        elif not short and self._ballast is None and ballast_bytes:
            with suppress(OSError):  # the reserve works without it
                self._ballast = self._disk.hold(self._path, ballast_bytes)
                free_bytes -= ballast_bytes
        return free_bytes, short
