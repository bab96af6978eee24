"""Copies a topic's new records into its export table, one transaction at a time."""

from collections.abc import Callable, Iterator

from quorumlog.client.blocking_client import Client
from quorumlog.client.readers import Reader
from quorumlog.protocol.cluster import Topic
from quorumlog.protocol.columns import record_size
from quorumlog.protocol.errors import PositionOutOfRange, QuorumlogError, StaleCheckpoint
from quorumlog.protocol.limits import MIB
from quorumlog.protocol.records import Record

from .export_table import ExportTable

# The size of one transaction. Each costs a few fsyncs, and keeps other users of the file waiting.
STEP_RECORDS = 20_000
STEP_BYTES = 8 * MIB


def copy_records(client: Client, topic: Topic, table: ExportTable, progress: Callable[[int], None]) -> int:
    count = 0
    try:
        with client.read(topic.name, start=table.checkpoint) as reader:
            for records in _steps(reader):
                table.add(records)
                count += len(records)
                progress(count)
    except StaleCheckpoint:
        raise QuorumlogError(f"topic {topic.name} was made again as the export began; run it again") from None
    except PositionOutOfRange as error:
        cause = str(error).partition(";")[0]  # without its cure, which is for `read`
        raise QuorumlogError(
            f"{table} cannot go on without a gap, since {cause}; export to a new table with --table"
        ) from None
    return count


def _steps(reader: Reader) -> Iterator[list[Record]]:
    records: list[Record] = []
    size_bytes = 0
    try:
        for record in reader:
            records.append(record)
            size_bytes += record_size(record.key, record.value, record.headers)
            if len(records) >= STEP_RECORDS or size_bytes >= STEP_BYTES:
                yield records
                records, size_bytes = [], 0
    except QuorumlogError:
        yield records  # the cluster may never have these again
        raise
    yield records
