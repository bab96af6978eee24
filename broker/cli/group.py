"""`quorumlog group`: showing, moving and deleting consumer groups."""

from typing import Annotated

import typer
from typer import Argument, Option

from ... import Client, GroupPartition
from ...protocol.addresses import DEFAULT_ADDRESS
from .options import DEFAULT_TIMEOUT_S, AsJson, Server, Timeout, check_number
from .output import counted, emit_json, emit_line, emit_table, tell
from .places import PLACE_METAVAR, parse_place

app = typer.Typer(help="List, describe, reset and delete consumer groups.", no_args_is_help=True)

GroupName = Annotated[str, Argument(metavar="NAME", help="The group's name.")]


@app.command("list")
def list_groups(
    as_json: AsJson = False, server: Server = DEFAULT_ADDRESS, timeout_s: Timeout = DEFAULT_TIMEOUT_S
) -> None:
    """List the groups."""
    with Client(server, timeout=timeout_s) as client:
        groups = client.groups()
    if as_json:
        emit_json(groups)
    elif groups:
        emit_table(["group", "state"], [(group.name, group.state) for group in groups])
    else:
        tell("there are no groups; `quorumlog read TOPIC --group NAME` makes one")


@app.command()
def describe(
    name: GroupName, as_json: AsJson = False, server: Server = DEFAULT_ADDRESS, timeout_s: Timeout = DEFAULT_TIMEOUT_S
) -> None:
    """Show a group's members, positions and lag."""
    with Client(server, timeout=timeout_s) as client:
        group = client.describe_group(name)
    if as_json:
        emit_json(group)
        return
    emit_line(f"group {name} is {group.state}, with {counted(len(group.members), 'member')} and a lag of {group.lag}")
    if group.partitions:
        emit_line()
        emit_table(["topic", "partition", "position", "start", "end", "lag", "member"], map(_row, group.partitions))
    busy = {it.member for it in group.partitions}
    if idle := [member for member in group.members if member not in busy]:
        emit_line(f"\nwithout a partition: {', '.join(idle)}")
    for it in group.partitions:
        if it.position is not None and it.position < it.start:
            tell(f"retention deleted positions {it.position}-{it.start - 1} of {it.topic}/{it.partition} unhandled")


@app.command()
def reset(
    name: GroupName,
    topic: Annotated[str, Option("--topic", metavar="TOPIC", help="The topic on which to move the group.")],
    to: Annotated[str, Option("--to", metavar=PLACE_METAVAR, help="Where the group goes on from.")],
    partition: Annotated[
        int | None, Option(min=0, callback=check_number, metavar="N", help="Move only this partition.")
    ] = None,
    server: Server = DEFAULT_ADDRESS,
    timeout_s: Timeout = DEFAULT_TIMEOUT_S,
) -> None:
    """Move a group's positions, or make a group that starts there.

    The group must have no members.
    """
    place = parse_place(to, "--to")
    with Client(server, timeout=timeout_s) as client:
        client.reset_group(name, topic, to=place, partition=partition)
    tell(f"group {name} goes on from {to} on {topic if partition is None else f'{topic}/{partition}'}")


@app.command()
def delete(name: GroupName, server: Server = DEFAULT_ADDRESS, timeout_s: Timeout = DEFAULT_TIMEOUT_S) -> None:
    """Delete a group and its positions.

    The group must have no members. No record is deleted.
    """
    with Client(server, timeout=timeout_s) as client:
        client.delete_group(name)
    tell(f"deleted group {name}")


def _row(it: GroupPartition) -> tuple[object, ...]:
    position = "-" if it.position is None else it.position
    return it.topic, it.partition, position, it.start, it.end, it.lag, it.member or "-"
