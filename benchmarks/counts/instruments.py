"""The three ways of watching processes. Each slows what it watches, or is spoilt by that, so they take turns."""

import json
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.processes import Children, last_lines
from benchmarks.systems.base import PATIENCE_S

from . import probe

Totals = Counter[str]
Instrument = Callable[[int], Totals]  # a process's totals so far

CALLS = "Python calls"
BUILTIN_CALLS = "Calls of built-ins"
TURNS = "Turns of the loop"
HAND_OFFS = "Thread hand-offs"
SYSTEM_CALLS = "System calls"
KERNEL_BYTES = "Bytes through the kernel"
ALLOCATED_BYTES = "Bytes into new buffers"
CPU = "CPU (µs)"
COUNTS = (CALLS, BUILTIN_CALLS, TURNS, HAND_OFFS, SYSTEM_CALLS, KERNEL_BYTES, ALLOCATED_BYTES, CPU)

_SLOT_OF = {
    CALLS: probe.CALLS,
    BUILTIN_CALLS: probe.BUILTIN_CALLS,
    TURNS: probe.TURNS,
    HAND_OFFS: probe.HAND_OFFS,
    ALLOCATED_BYTES: probe.ALLOCATED_BYTES,
}
# strace splits a call in two lines when another thread's comes between. This matches the one that has the result.
_FINISHED_CALL = re.compile(r"^\d+ +([\d.]+) (?:<\.\.\. )?(\w+).*= (-?\d+|0x\w+)(?: .*)?$", re.MULTILINE)
_COPIES = re.compile(r"p?(read|write)(v|v2|64)?|(send|recv)(to|from|msg)?|sendfile|splice|copy_file_range")


def cpu(pid: int) -> Totals:
    clock = ~pid << 3 | 2  # what clock_getcpuclockid gives on Linux; /proc counts only in hundredths of a second
    return Counter({CPU: time.clock_gettime_ns(clock) // 1000})


class Probes:
    """Reads the probes of several processes."""

    def __init__(self, directory: Path, pids: Sequence[int]) -> None:
        self._directory = directory
        self._slots = {pid: probe.map_slots(directory, pid) for pid in pids}

    def start(self) -> None:
        # All together, or a broker whose clock still ran would take the slowed ones for dead.
        for pid in self._slots:
            os.kill(pid, probe.REPORT_SIGNAL)
        _block_until("the probes", lambda: all(slots[probe.REPORTS] for slots in self._slots.values()))

    def totals(self, pid: int) -> Totals:
        slots = self._slots[pid].tolist()
        return Counter({name: slots[slot] for name, slot in _SLOT_OF.items()})

    def take_calls(self, pid: int) -> Totals:
        """The calls of each function since this was last asked."""
        slots = self._slots[pid]
        reports = slots[probe.REPORTS]
        os.kill(pid, probe.REPORT_SIGNAL)
        _block_until(f"the probe of process {pid}", lambda: slots[probe.REPORTS] > reports)
        calls: Totals = Counter()
        for name, count in json.loads(probe.calls_file(self._directory, pid).read_text()):
            calls[name] = calls.get(name, 0) + count  # a Counter's own default would be a call, and counted
        return calls

    def retire(self) -> None:
        for pid, slots in self._slots.items():
            slots[probe.RETIRED] = 1
            self.take_calls(pid)


class Traces:
    """The system calls of several processes, from strace's files once it has ended."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextmanager
    def recording(self, pids: Sequence[int]) -> Iterator[None]:
        with Children() as children:
            tracers = [self._attach(children, pid) for pid in pids]
            yield
            for tracer in tracers:
                tracer.terminate()
                tracer.wait()

    def between(self, pid: int, spans: Sequence[tuple[float, float]]) -> list[Totals]:
        """For each span of the wall clock: the two totals, and the calls by name."""
        found: list[Totals] = [Counter() for _ in spans]
        for at_s, name, result in _FINISHED_CALL.findall((self._directory / f"{pid}.trace").read_text()):
            for totals, (began_s, ended_s) in zip(found, spans, strict=True):
                if began_s <= float(at_s) < ended_s:
                    totals.update((SYSTEM_CALLS, name))
                    totals[KERNEL_BYTES] += max(0, int(result, 0)) if _COPIES.fullmatch(name) else 0
        return found

    def _attach(self, children: Children, pid: int) -> subprocess.Popen[bytes]:
        def attached() -> bool:
            if tracer.poll() is not None:
                raise BenchmarkError(f"strace failed; run as root, or use --no-strace:\n{last_lines(log_file)}")
            return "attached" in log_file.read_text()

        log_file = self._directory / f"{pid}.strace.log"
        command = ["strace", "-f", "-ttt", "-e", "raw=all", "-o", f"{self._directory}/{pid}.trace", "-p", str(pid)]
        tracer = children.spawn_logged(command, log_file, env=os.environ | {"LC_ALL": "C"})
        _block_until("strace", attached)
        return tracer


def wait_until_asleep(pids: Sequence[int]) -> None:
    """Until no thread runs or waits for a disk, twice in a row: work may be on its way from one to another."""

    def asleep() -> bool:
        try:
            stats = [path.read_text() for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/stat")]
        except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
            return False
        return all(stat.rpartition(") ")[2].startswith("S") for stat in stats)

    _block_until("the brokers to fall idle", lambda: asleep() and asleep())


def _block_until(goal: str, reached: Callable[[], bool]) -> None:
    deadline_s = time.monotonic() + PATIENCE_S
    while not reached():
        if time.monotonic() > deadline_s:
            raise BenchmarkError(f"waited {PATIENCE_S:.0f} s for {goal}")
        time.sleep(0.005)
