"""`quorumlog export`: a topic into a SQLite table, from where the last export ended."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from quorumlog.client.blocking_client import Client
from quorumlog.client.readers import Reader
from quorumlog.protocol.cluster import Topic
from quorumlog.protocol.columns import record_size
from quorumlog.protocol.errors import PositionOutOfRange, QuorumlogError, Rejected, StaleCheckpoint
from quorumlog.protocol.limits import MIB, check_topic_name
from quorumlog.protocol.records import Record

from .options import TopicName
from .output import counted, tell
from .progress import progress_bar
from .target import Target, client_command
from .topic import find_topic

if TYPE_CHECKING:
    from quorumlog.tools.export_table import ExportTable

# Of one transaction. Each costs a few fsyncs, and keeps other users of the file waiting.
STEP_RECORDS = 20_000
STEP_BYTES = 8 * MIB


def _check_table(name: str | None) -> str | None:
    if name is not None:
        try:
            check_topic_name(name)
        except Rejected:
            raise BadParameter("expected 1-249 characters from A-Za-z0-9._-") from None
    return name


@client_command
def export(
    target: Target,
    topic: TopicName,
    file: Annotated[Path, Argument(metavar="FILE.db", help="A SQLite database, which is made if need be.")],
    table_name: Annotated[
        str | None,
        Option("--table", metavar="NAME", callback=_check_table, help="The table.  [default: the topic's name]"),
    ] = None,
) -> None:
    """Copy a topic into a SQLite table.

    Run again, it adds the records that have come since.
    """
    from quorumlog.tools.export_table import open_table

    with target.client() as client:
        described = find_topic(client, topic)
        ranges = client.positions(topic)
        with open_table(file, table_name or topic, described, ranges) as table:
            positions = table.checkpoint.positions
            expected = sum(max(0, held.end - positions[held.partition]) for held in ranges)
            try:
                with progress_bar(topic) as progress:
                    count = _copy(client, described, table, lambda done: progress(done, max(done, expected)))
            finally:
                if table.lost:
                    lost = f"a forced recovery has lost {counted(table.lost, 'record')} that had been exported"
                    tell(f'{lost}: those rows are now in table "{table.lost_name}"')
    tell(f"exported {counted(count, 'record')} to {table}")


def _copy(client: Client, topic: Topic, table: "ExportTable", progress: Callable[[int], None]) -> int:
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
