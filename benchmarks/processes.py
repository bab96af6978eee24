"""Child processes that cannot outlive this one."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

# The keeper leads the children's process group. Its stdin closes when this process ends, even by SIGKILL.
_KEEPER = ["/bin/sh", "-c", "trap '' HUP; read -r line; kill -s KILL 0"]


class Children:
    """A context manager. Leaving it kills every child, and so does the death of this process."""

    def __enter__(self) -> Self:
        self._keeper = subprocess.Popen(_KEEPER, stdin=subprocess.PIPE, process_group=0)
        self._children: list[subprocess.Popen[bytes]] = []
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.communicate()
        for child in self._children:
            with child:
                child.kill()

    def spawn(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(command, process_group=self._keeper.pid, **options)
        self._children.append(child)
        return child

    def spawn_logged(self, command: Sequence[str | Path], log_file: Path, **options: Any) -> subprocess.Popen[bytes]:
        with log_file.open("ab") as log:
            return self.spawn(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)


def last_lines(log_file: Path, count: int = 5) -> str:
    return "\n".join(log_file.read_text(encoding="utf-8", errors="replace").splitlines()[-count:])
