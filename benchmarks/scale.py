"""How long and how large each workload is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    """Systems differ a hundredfold in speed, so a workload runs for a time and not for a count of records."""

    name: str
    main_s: float  # a workload that has a target
    side_s: float  # bulk appends of the other record sizes
    bulk_bytes: int  # ends a bulk append early, to bound the disk that it takes
    jvm_warm_up_appends: int
    calm_s: float  # appends before a fault, and again after it
    keyed_partitions: int
    spread_partitions: int
    spread_clients: int
    idle_partitions: int
    idle_s: float
    small_log_bytes: int
    restarts: int
    seeks: int
    stream_keys: int  # of the small topic that indexes its keys
    few_keys: int
    many_keys: int
    many_sources: int
    source_retention_bytes: int
    partition_counts: tuple[int, int, int, int]
    topic_counts: tuple[int, int]


FULL = Scale(
    name="full",
    main_s=3,
    side_s=1,
    bulk_bytes=500_000_000,
    jvm_warm_up_appends=25_000,
    calm_s=1,
    keyed_partitions=64,
    spread_partitions=256,
    spread_clients=50,
    idle_partitions=1000,
    idle_s=300,
    small_log_bytes=500_000_000,
    restarts=3,
    seeks=200,
    stream_keys=10_000,
    few_keys=100_000,
    many_keys=10_000_000,
    many_sources=100_000,
    source_retention_bytes=20 * 2**20,
    partition_counts=(410, 1024, 4096, 9999),
    topic_counts=(100, 1000),
)
QUICK = Scale(
    name="quick",
    main_s=0.1,
    side_s=0.05,
    bulk_bytes=4_000_000,
    jvm_warm_up_appends=0,
    calm_s=0.1,
    keyed_partitions=8,
    spread_partitions=8,
    spread_clients=4,
    idle_partitions=10,
    idle_s=0.2,
    small_log_bytes=1_000_000,
    restarts=1,
    seeks=5,
    stream_keys=20,
    few_keys=100,
    many_keys=1000,
    many_sources=200,
    source_retention_bytes=40 * 2**10,
    partition_counts=(1, 2, 4, 8),
    topic_counts=(2, 5),
)
