"""What Quorumlog aims for. Each target bounds one of its medians, as a multiple of another figure of the same run."""

from dataclasses import dataclass

from benchmarks.workloads.roster import WORKLOAD_OF
from quorumlog.config.settings import Settings

from .results import Run

AT_LEAST = "≥"
AT_MOST = "≤"

_ELECTION_TIMEOUT_MS: float = Settings.model_fields["election_timeout_ms"].default


@dataclass(frozen=True)
class Target:
    figure: str
    sense: str
    bound: float
    of: str  # what the bound is a multiple of, in words; empty when it is in the figure's own unit
    base: tuple[str, str] | float = 1  # a system and a figure, or a constant
    system: str = "quorumlog"

    def judge(self, run: Run) -> tuple[float | None, str]:
        """The ratio, and "met" or "missed"; or else why there is none."""
        ours = _look_up(run, self.system, self.figure)
        base = _look_up(run, *self.base) if isinstance(self.base, tuple) else self.base
        if isinstance(ours, str):
            return None, ours
        if isinstance(base, str):
            return None, base
        ratio = ours / base
        met = ratio >= self.bound if self.sense == AT_LEAST else ratio <= self.bound
        return ratio, "met" if met else "missed"


def _look_up(run: Run, system: str, figure: str) -> float | str:
    if problem := run.problem(system, WORKLOAD_OF[figure].name):
        return f"{system} {problem}"
    value = run.median(system, figure)
    return "not run" if value is None else value


def _beside(figure: str, sense: str, bound: float, system: str, label: str) -> Target:
    return Target(figure, sense, bound, label, (system, figure))


def _same_client(figure: str) -> Target:
    return Target(
        figure, AT_LEAST, 1, "Kafka with fsync, by the same client", ("kafka-fsync", figure), "quorumlog-kafka"
    )


def _in_timeouts(figure: str, bound: float) -> Target:
    return Target(figure, AT_MOST, bound, "the election timeout", _ELECTION_TIMEOUT_MS)


def _as_log_grows(name: str, sense: str, bound: float) -> Target:
    return Target(f"large_{name}", sense, bound, "the small log", ("quorumlog", f"small_{name}"))


TARGETS = [
    _beside("append_256", AT_LEAST, 15, "nats", "NATS with atomic batches"),
    Target("append_256", AT_LEAST, 15, "NATS with publish_async", ("nats", "unbatched")),
    _beside("append_256", AT_LEAST, 1.25, "kafka-fsync", "Kafka with fsync"),
    _beside("append_256", AT_LEAST, 1, "kafka", "Kafka"),
    _beside("tasks", AT_LEAST, 2, "nats", "NATS"),
    _beside("single_p50", AT_MOST, 2.5, "nats", "NATS"),
    _beside("single_p50", AT_MOST, 1, "nats-fsync", "NATS with fsync"),
    _beside("single_p50", AT_MOST, 1, "kafka-fsync", "Kafka with fsync"),
    _beside("read_256", AT_LEAST, 30, "nats", "NATS"),
    _beside("read_256", AT_LEAST, 2, "kafka", "Kafka"),
    _beside("paced_p99", AT_MOST, 1, "nats-fsync", "NATS with fsync"),
    _beside("paced_p99", AT_MOST, 1, "kafka-fsync", "Kafka with fsync"),
    _beside("kill_gap", AT_MOST, 0.25, "nats", "NATS"),
    _beside("kill_gap", AT_MOST, 0.25, "kafka", "Kafka"),
    *map(_same_client, ("append_256", "tasks", "perf_test", "perf_test_tuned")),
    _in_timeouts("pause_gap", 2.5),
    _in_timeouts("terminate_gap", 0.25),
    Target("keyed", AT_LEAST, 0.5, "one partition", ("quorumlog", "append_256")),
    Target("idle_cpu", AT_MOST, 5, ""),
    Target("idle_memory", AT_MOST, 250, ""),
    Target("idle_disk", AT_MOST, 100, ""),
    Target("idle_elections", AT_MOST, 0, ""),
    _in_timeouts("idle_recovery", 10),
    _as_log_grows("restart", AT_MOST, 1.5),
    _as_log_grows("seek", AT_MOST, 1.5),
    _as_log_grows("append", AT_LEAST, 1 / 1.5),
    _as_log_grows("memory", AT_MOST, 1.25),  # "flat", with room for the allocator's noise
    _as_log_grows("stream", AT_MOST, 2),
]
