"""The disk seam: the few file operations that storage needs, and a way to run them off the event loop."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Protocol, TypeVar

import trio
from outcome import Outcome

T = TypeVar("T")


class File(Protocol):
    """An open file. Nothing written is durable before `sync` returns."""

    def read(self, offset: int, size: int) -> bytes:
        """Shorter than `size` only at the end of the file."""

    def write(self, offset: int, data: bytes | bytearray) -> None: ...

    def size(self) -> int: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Disk(Protocol):
    """Every method but `submit` blocks and may raise OSError, so it is called from a job.

    A name that was made, changed or removed is durable only after `sync_directory` on its parent.
    """

    def submit(self, job: Callable[[], T], done: Callable[[Outcome[T]], None]) -> None:
        """Run `job` off the event loop, then `done` on it. Jobs may overlap, and one that hangs delays no other."""

    def open(self, path: PurePath, *, create: bool = False) -> File:
        """With `create`, the file is made if it is missing and emptied if it is not."""

    def names(self, directory: PurePath) -> list[str]:
        """Sorted."""

    def make_directory(self, path: PurePath) -> None:
        """It may be there already."""

    def sync_directory(self, path: PurePath) -> None: ...

    def rename(self, source: PurePath, target: PurePath) -> None: ...

    def remove(self, path: PurePath) -> None: ...

    def remove_directory(self, path: PurePath) -> None:
        """It must be empty."""


async def run_job(disk: Disk, job: Callable[[], T]) -> T:
    """Wait for a job. Cancelling the wait does not stop it."""
    results: list[Outcome[T]] = []
    finished = trio.Event()

    def done(result: Outcome[T]) -> None:
        results.append(result)
        finished.set()

    disk.submit(job, done)
    await finished.wait()
    return results[0].unwrap()
