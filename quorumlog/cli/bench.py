"""`quorumlog bench`: runs the workload on a cluster and prints its figures."""

import contextlib
import secrets
from typing import Annotated

import anyio
from msgspec.structs import asdict, replace
from typer import BadParameter, Option

from quorumlog.client.blocking_client import Client
from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.limits import MAX_RECORD_BYTES, MAX_TOPIC_PARTITIONS, MIB
from quorumlog.tools.bench import (
    BATCHES_IN_FLIGHT,
    MIN_RECORD_BYTES,
    Figures,
    Results,
    batch_records,
    make_values,
    measure,
)
from quorumlog.tools.local_cluster import ProcessCluster

from .options import AsJson, check_servers
from .output import counted, emit_json, emit_line, emit_table, tell
from .signals import interrupt_on_termination
from .target import Target, client_command

_DEFAULT_RECORDS = 400_000
_DEFAULT_TOTAL_BYTES = 128 * MIB
# Every record is held twice, as sent and as read back.
_MAX_RECORDS = 10_000_000
_MAX_TOTAL_BYTES = 2048 * MIB


@client_command
def bench(
    target: Target,
    partitions: Annotated[
        int, Option(min=1, max=MAX_TOPIC_PARTITIONS, metavar="N", help="Partitions to load at once.")
    ] = 1,
    records: Annotated[
        int | None,
        Option(min=1, max=_MAX_RECORDS, metavar="N", help="Records in all.  [default: 400000, or 128 MiB if fewer]"),
    ] = None,
    size: Annotated[
        int, Option(min=MIN_RECORD_BYTES, max=MAX_RECORD_BYTES, metavar="BYTES", help="The size of each record.")
    ] = 256,
    as_json: AsJson = False,
    # Not from QUORUMLOG_SERVER: load goes to a cluster that is in use only when it is named outright.
    server: Annotated[
        str | None,
        Option(metavar="HOST:PORT,...", callback=check_servers, help="Use this cluster, not a throwaway one."),
    ] = None,
) -> None:
    """Measure appends and reads, and verify them.

    This starts three brokers of its own unless given --server, where it makes a topic and deletes it afterwards.
    """
    records = records or max(partitions, min(_DEFAULT_RECORDS, _DEFAULT_TOTAL_BYTES // size))
    if records < partitions:
        raise BadParameter("there must be a record for each partition at least", param_hint="--records")
    if records * size > _MAX_TOTAL_BYTES:
        raise BadParameter("the records are held in memory, and may come to 2 GiB at most", param_hint="--records")
    values = make_values(records, size)
    interrupt_on_termination()
    with contextlib.ExitStack() as stack:
        if server is None:
            tell("starting three brokers")
            target = Target(stack.enter_context(ProcessCluster(3)).address, target.timeout_s)
        else:
            target = replace(target, server=server)
        client = stack.enter_context(target.client())
        topic = client.create_topic(f"bench-{secrets.token_hex(4)}", partitions=partitions)
        stack.callback(_delete, client, topic.name)
        results = anyio.run(_measure, target, topic.name, partitions, values)
    if as_json:
        _emit_json(results, size, topic.replicas)
    else:
        _emit_text(results, size, topic.replicas)


async def _measure(target: Target, topic: str, partitions: int, values: list[bytes]) -> Results:
    async with target.async_client() as client:
        return await measure(client, topic, partitions, values)


def _delete(client: Client, topic: str) -> None:
    try:
        client.delete_topic(topic)
    except QuorumlogError as error:  # raising would hide the results, or the failure that came first
        tell(f"{topic} may be left behind ({error}); remove it with `quorumlog topic delete {topic}`")


def _emit_json(results: Results, size_bytes: int, replicas: int) -> None:
    emit_json(
        {
            "size": size_bytes,
            "replicas": replicas,
            "batch_records": batch_records(size_bytes),
            "batches_in_flight": BATCHES_IN_FLIGHT,
            "partitions": [{"partition": n, **asdict(figures)} for n, figures in enumerate(results.partitions)],
            "total": results.total,
            "single_append": {"p50_ms": results.single_p50_ms, "p99_ms": results.single_p99_ms},
        }
    )


def _emit_text(results: Results, size_bytes: int, replicas: int) -> None:
    emit_line(
        f"{results.total.records:,} records of {size_bytes:,} bytes were appended to {counted(replicas, 'replica')} "
        "with fsync, read back and verified.\n"
    )
    emit_table(
        ["partition", "records", "records/s", "MB/s", "p50 ms", "p99 ms", "read records/s", "read MB/s"],
        [*(_row(str(n), figures) for n, figures in enumerate(results.partitions)), _row("total", results.total)],
    )
    emit_line(
        f"\np50 and p99 are the time from sending a batch of up to {batch_records(size_bytes):,} records to its "
        "acknowledgement,",
        f"with {BATCHES_IN_FLIGHT} batches in flight on each partition. MB are before compression.",
        f"One record at a time, with nothing else in flight: p50 {results.single_p50_ms:.2f} ms, "
        f"p99 {results.single_p99_ms:.2f} ms.",
    )


def _row(name: str, figures: Figures) -> list[str]:
    return [
        name,
        f"{figures.records:,}",
        f"{figures.records_per_s:,.0f}",
        f"{figures.mb_per_s:,.1f}",
        f"{figures.p50_ms:.2f}",
        f"{figures.p99_ms:.2f}",
        f"{figures.read_records_per_s:,.0f}",
        f"{figures.read_mb_per_s:,.1f}",
    ]
