"""Opens SQLite's files."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from .permissions import FILE_MODE


def connect_privately(path: Path) -> sqlite3.Connection:
    """SQLite would make the file readable by all. Its side files take the mode of this one."""
    with suppress(OSError):  # it is there already, or SQLite says what is wrong
        path.touch(FILE_MODE, exist_ok=False)
    return sqlite3.connect(path, check_same_thread=False)
