"""The three server processes of a peer."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.processes import Children, last_lines

BROKER_IDS = (1, 2, 3)


class Servers:
    def __init__(self, children: Children, directory: Path) -> None:
        self._children = children
        self._directory = directory
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def spawn(self, broker_id: int, command: Sequence[str | Path]) -> None:
        log_file = self._log_file(broker_id)
        self._processes[broker_id] = self._children.spawn_logged(command, log_file, cwd=self._directory)

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes.values()]

    def kill(self, broker_id: int) -> None:
        process = self._processes.pop(broker_id)
        process.kill()
        process.wait()

    def check_running(self) -> None:
        for broker_id, process in self._processes.items():
            if process.poll() is not None:
                raise BenchmarkError(f"broker {broker_id} has ended:\n{last_lines(self._log_file(broker_id))}")

    def wait_for_success(self) -> None:
        for broker_id, process in self._processes.items():
            if process.wait() != 0:
                raise BenchmarkError(
                    f"broker {broker_id} could not be set up:\n{last_lines(self._log_file(broker_id))}"
                )

    def _log_file(self, broker_id: int) -> Path:
        return self._directory / f"broker-{broker_id}.log"
