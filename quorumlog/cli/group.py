"""`quorumlog group`: showing, moving and deleting consumer groups."""

import shlex
from typing import Annotated

import typer
from typer import Argument, Option

from quorumlog.protocol.cluster import GroupPartition

from .options import AsJson, number_option
from .output import counted, emit_json, emit_line, emit_table, tell
from .places import PLACE_METAVAR, parse_place
from .target import Target, client_command

app = typer.Typer(help="List, describe, reset and delete consumer groups.", no_args_is_help=True)

GroupName = Annotated[str, Argument(metavar="NAME", help="The group's name.")]


@app.command("list")
@client_command
def list_groups(target: Target, as_json: AsJson = False) -> None:
    """List the groups."""
    with target.client() as client:
        groups = client.groups()
    if as_json:
        emit_json(groups)
    elif groups:
        emit_table(["group", "state"], [(group.name, group.state) for group in groups])
    else:
        tell("there are no groups; `quorumlog read TOPIC --group NAME` makes one")


@app.command()
@client_command
def describe(target: Target, name: GroupName, as_json: AsJson = False) -> None:
    """Show a group's members, positions and lag."""
    with target.client() as client:
        group = client.describe_group(name)
    if as_json:
        emit_json(group)
        return
    state = f"group {name} is {group.state}, with {counted(len(group.members), 'member')} and a lag of {group.lag}"
    emit_line(f"{state}; it has missed {counted(group.missed, 'record')}" if group.missed else state)
    if group.partitions:
        emit_line()
        emit_table(["topic", "partition", "position", "start", "end", "lag", "member"], map(_row, group.partitions))
    busy = {it.member for it in group.partitions}
    if idle := [member for member in group.members if member not in busy]:
        emit_line(f"\nwithout a partition: {', '.join(idle)}")
    for it in group.partitions:
        if it.missed:
            tell(f"retention deleted positions {it.position}-{it.start - 1} of {it.topic}/{it.partition} unhandled")


@app.command()
@client_command
def reset(
    target: Target,
    name: GroupName,
    topic: Annotated[str, Option("--topic", metavar="TOPIC", help="The topic on which to move the group.")],
    to: Annotated[str, Option("--to", metavar=PLACE_METAVAR, help="Where the group goes on from.")],
    partition: Annotated[int | None, number_option(0, "Move only this partition.")] = None,
) -> None:
    """Move a group's positions, or make a group that starts there.

    The group must have no members.
    """
    place = parse_place(to, "--to")
    with target.client() as client:
        done = client.reset_group(name, topic, to=place, partition=partition)
    if done.created:
        tell(f"made a new group {name}, since there was none of that name")
    if done.similar:
        undo = f"`quorumlog group delete {shlex.quote(name)}` removes the new one"
        tell(f"did you mean {' or '.join(done.similar)}? That was not reset, and {undo}")
    tell(f"group {name} goes on from {to} on {topic if partition is None else f'{topic}/{partition}'}")


@app.command()
@client_command
def delete(target: Target, name: GroupName) -> None:
    """Delete a group and its positions.

    The group must have no members. No record is deleted.
    """
    with target.client() as client:
        client.delete_group(name)
    tell(f"deleted group {name}")


def _row(it: GroupPartition) -> tuple[object, ...]:
    position = "-" if it.position is None else it.position
    return it.topic, it.partition, position, it.start, it.end, it.lag, it.member or "-"
