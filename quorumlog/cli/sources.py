"""`quorumlog source`: showing and forgetting the named writers that a topic's partitions remember."""

from typing import Annotated

import typer
from typer import Argument

from quorumlog.protocol.errors import QuorumlogError

from .options import AsJson, TopicName, number_option
from .output import counted, emit_json, emit_table, tell
from .target import Target, client_command

app = typer.Typer(help="List and forget a topic's sources.", no_args_is_help=True)

OnePartition = Annotated[int | None, number_option(0, "Only this partition.")]


@app.command("list")
@client_command
def list_sources(target: Target, topic: TopicName, partition: OnePartition = None, as_json: AsJson = False) -> None:
    """List a topic's sources, with the last sequence that each partition has from them."""
    with target.client() as client:
        sources = client.sources(topic, partition=partition)
    if as_json:
        emit_json(sources)
    elif sources:
        emit_table(["source", "partition", "sequence"], [(it.name, it.partition, it.sequence) for it in sources])
    else:
        tell(f"{_place(topic, partition)} has no sources")


@app.command()
@client_command
def forget(
    target: Target,
    topic: TopicName,
    names: Annotated[list[str], Argument(metavar="NAME...", help="The sources' names.")],
    partition: OnePartition = None,
) -> None:
    """Forget sources, so that their names start afresh.

    Whatever they send again is then written again. No record is deleted.
    """
    with target.client() as client:
        forgotten = client.forget_sources(topic, *names, partition=partition)
    if forgotten:
        tell(f"forgot {counted(len(forgotten), 'source')} of {_place(topic, partition)}")
    if unknown := sorted(set(names).difference(forgotten)):
        cure = f"`quorumlog source list {topic}` shows those that it has"
        raise QuorumlogError(f"{_place(topic, partition)} has no source {', '.join(unknown)}: {cure}")


def _place(topic: str, partition: int | None) -> str:
    return f"topic {topic}" if partition is None else f"{topic}/{partition}"
