"""`quorumlog export`: a topic into a SQLite table, from where the last export ended."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from quorumlog.protocol.errors import Rejected
from quorumlog.protocol.limits import check_topic_name

from .options import TopicName
from .output import counted, tell
from .progress import progress_bar
from .target import Target, client_command
from .topic import find_topic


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
    from quorumlog.tools.export import copy_records
    from quorumlog.tools.export_table import open_table

    with target.client() as client:
        described = find_topic(client, topic)
        ranges = client.positions(topic)
        with open_table(file, table_name or topic, described, ranges) as table:
            positions = table.checkpoint.positions
            expected = sum(max(0, held.end - positions[held.partition]) for held in ranges)
            try:
                with progress_bar(topic) as progress:
                    count = copy_records(client, described, table, lambda done: progress(done, max(done, expected)))
            finally:
                if table.lost:
                    lost = f"a forced recovery has lost {counted(table.lost, 'record')} that had been exported"
                    tell(f'{lost}: those rows are now in table "{table.lost_name}"')
    tell(f"exported {counted(count, 'record')} to {table}")
