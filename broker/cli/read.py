"""`quorumlog read`: records to stdout."""

import math
import os
from collections.abc import Callable
from typing import Annotated

import msgspec
from typer import BadParameter, Option

from ... import Consumer, Record
from ...gateway.client.selection import ConsistencyName
from ...protocol.json_records import json_record
from .options import TopicName, check_number
from .output import emit
from .places import PLACE_METAVAR, parse_place
from .signals import interrupt_on_termination
from .target import Target, client_command

_GROUP_BATCH_RECORDS = 1000


@client_command
def read(
    target: Target,
    topic: TopicName,
    partition: Annotated[
        int | None, Option(min=0, callback=check_number, metavar="N", help="Read only this partition.")
    ] = None,
    start: Annotated[
        str | None, Option("--from", metavar=PLACE_METAVAR, help="Where to begin.  [default: earliest]")
    ] = None,
    last: Annotated[
        int | None,
        Option(
            min=0, callback=check_number, metavar="N", help="Begin with the last N records; across partitions, by time."
        ),
    ] = None,
    key: Annotated[
        str | None, Option("--key", metavar="KEY", help="Read only this key, from a topic made with --index-keys.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=0, callback=check_number, metavar="N", help="Stop after N records.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Wait for new records instead of stopping.")] = False,
    group: Annotated[
        str | None,
        Option("--group", metavar="NAME", help="Share the topic with this group's members, and save its place."),
    ] = None,
    consistency: Annotated[
        ConsistencyName, Option(help="local takes the contacted broker's own copy, which may lag but needs no quorum.")
    ] = "linearizable",
    as_json: Annotated[bool, Option("--json", help="Print each whole record as a line of JSON.")] = False,
) -> None:
    """Print a topic's values, one a line.

    Records come in order within each partition, up to the end as of the call.
    """
    if start is not None and last is not None:
        raise BadParameter("both say where to begin; give only one", param_hint="--from and --last")
    begin = parse_place(start or "earliest", "--from")
    render = json_lines if as_json else value_lines
    if group is not None:
        others = {"--partition": partition, "--from": start, "--last": last, "--key": key}
        others["--consistency"] = None if consistency == "linearizable" else consistency
        if clash := next((flag for flag, value in others.items() if value is not None), None):
            cure = "a group reads whole partitions from its saved positions, which `quorumlog group reset` moves"
            raise BadParameter(cure, param_hint=f"--group and {clash}")
        interrupt_on_termination()
        with (
            target.client() as client,
            client.consumer(topic, group=group, follow=follow) as consumer,
        ):
            _consume(consumer, math.inf if limit is None else limit, render)
        return
    with target.client() as client:
        reader = client.read(
            topic,
            partition=partition,
            start=begin,
            key=None if key is None else os.fsencode(key),
            last=last,
            limit=limit,
            follow=follow,
            consistency=consistency,
        )
        for records in reader.batches():
            emit(render(records))


def _consume(consumer: Consumer, limit: float, render: Callable[[list[Record]], bytes]) -> None:
    """A record is done once it has been written out."""
    for records in consumer.batches(_GROUP_BATCH_RECORDS) if limit else ():
        if len(records) >= limit:
            printed = records[: int(limit)]
            emit(render(printed))
            for record in {record.partition: record for record in printed}.values():
                consumer.commit(record)
            return
        emit(render(records))
        limit -= len(records)


def value_lines(records: list[Record]) -> bytes:
    return b"\n".join([*(record.value or b"" for record in records), b""])


def json_lines(records: list[Record]) -> bytes:
    return msgspec.json.Encoder().encode_lines(map(json_record, records))
