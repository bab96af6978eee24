"""A data directory holds every record, whoever may read them, so it is for its owner alone."""

import logging
import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .names import LOCK, MARKS, METASTORE, REPLICAS, WAL_FILE

FILE_MODE = 0o600
DIRECTORY_MODE = 0o700
_GROUP_AND_OTHERS = 0o077

logger = logging.getLogger(__name__)


def tighten(root: Path) -> None:
    """Take all rights from the group and from others, on the directory and on whatever a broker keeps in it.

    Only the owner of a file may. Kubernetes mounts a volume that root owns, and lets the broker in through its group.
    """
    shared = root.stat().st_mode & stat.S_ISVTX  # such as /tmp
    if shared or not _tighten(root):
        logger.info("%s stays open to other users, so only what the broker keeps in it is made private", root)
    if left := [path for path in _contents(root) if not _tighten(path)]:
        logger.warning(
            "other users have access to %s and %d more: give them to this user, on a file system that has modes",
            left[0],
            len(left) - 1,
        )


def connect_privately(path: Path) -> sqlite3.Connection:
    """SQLite would make the file readable by all. Its side files take the mode of this one."""
    with suppress(OSError):  # it is there already, or SQLite says what is wrong
        path.touch(FILE_MODE, exist_ok=False)
    return sqlite3.connect(path, check_same_thread=False)


def _contents(root: Path) -> Iterator[Path]:
    yield from (root / LOCK, root / MARKS, root / REPLICAS, root / WAL_FILE, *root.glob(f"{METASTORE}*"))
    for parent, directories, files in os.walk(root / REPLICAS):
        yield from (path for name in directories + files if not (path := Path(parent, name)).is_symlink())


def _tighten(path: Path) -> bool:
    """Whether it is now private, or is not there."""
    try:
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _GROUP_AND_OTHERS:
            path.chmod(mode & ~_GROUP_AND_OTHERS)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
