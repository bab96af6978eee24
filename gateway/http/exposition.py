"""Samples as Prometheus reads them. With thousands of partitions this takes a while, so it runs on a thread."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family

from quorumlog.gateway.monitoring.metrics import Metric, Sample
from quorumlog.runtime.metrics import BOUNDS_S, METRICS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LOOP_DELAYS = "loop_delay_seconds", "How late the event loop ran a timer that is set ten times a second."
_COMMITS = "commit_seconds", "From a leader's append of an entry to its commit."
_FSYNCS = "fsync_seconds", "How long the sync of a log's file took."


def render(samples: list[Sample], data: Path | None) -> bytes:
    """`data` is a broker's directory. A gateway has none."""
    return generate_latest(_Scrape(samples, data))


class _Scrape:
    def __init__(self, samples: list[Sample], data: Path | None) -> None:
        self._samples = samples
        self._data = data

    def collect(self) -> Iterator[Family]:
        yield from ProcessCollector(registry=None).collect()
        yield _histogram(*_LOOP_DELAYS, *METRICS.loop_delays.read())
        yield from _families(self._samples)
        if self._data:
            yield _histogram(*_COMMITS, *METRICS.commits.read())
            yield _histogram(*_FSYNCS, *METRICS.fsyncs.read())
            with suppress(OSError):  # the other figures matter most when the disk has gone
                usage = shutil.disk_usage(self._data)
                yield from _families(
                    [(Metric.DISK_FREE_BYTES, (), usage.free), (Metric.DISK_SIZE_BYTES, (), usage.total)]
                )


def _families(samples: Iterable[Sample]) -> Iterable[Family]:
    families: dict[Metric, CounterMetricFamily | GaugeMetricFamily] = {}
    for metric, labels, value in samples:
        if (family := families.get(metric)) is None:
            kind = CounterMetricFamily if metric.name.endswith("_TOTAL") else GaugeMetricFamily
            description, *names = metric.value
            family = families[metric] = kind(f"quorumlog_{metric.name.lower()}", description, labels=names)
        family.add_metric(labels, value)
    return families.values()


def _histogram(name: str, description: str, counts: list[int], total_s: float) -> Family:
    buckets = list(zip([*map(str, BOUNDS_S), "+Inf"], accumulate(counts), strict=True))
    return HistogramMetricFamily(f"quorumlog_{name}", description, buckets=buckets, sum_value=total_s)
