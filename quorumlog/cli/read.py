"""`quorumlog read`: records to stdout."""

import math
import os
from typing import Annotated

from typer import BadParameter, Option

from quorumlog.client.consumers import Consumer
from quorumlog.client.reading.selection import ConsistencyName

from .group_printer import GroupPrinter
from .options import TopicName, number_option
from .output import emit, record_lines
from .places import PLACE_METAVAR, parse_place
from .signals import interrupt_on_termination
from .target import Target, client_command

_GROUP_BATCH_RECORDS = 1000


@client_command
def read(
    target: Target,
    topic: TopicName,
    partition: Annotated[int | None, number_option(0, "Read only this partition.")] = None,
    start: Annotated[
        str | None, Option("--from", metavar=PLACE_METAVAR, help="Where to begin.  [default: earliest]")
    ] = None,
    last: Annotated[int | None, number_option(0, "Begin with the last N records; across partitions, by time.")] = None,
    key: Annotated[
        str | None, Option("--key", metavar="KEY", help="Read only this key, from a topic made with --index-keys.")
    ] = None,
    limit: Annotated[int | None, number_option(0, "Stop after N records.")] = None,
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
    if group is not None:
        others = {"--partition": partition, "--from": start, "--last": last, "--key": key}
        others["--consistency"] = None if consistency == "linearizable" else consistency
        if clash := next((flag for flag, value in others.items() if value is not None), None):
            cure = "a group reads whole partitions from its saved positions, which `quorumlog group reset` moves"
            raise BadParameter(cure, param_hint=f"--group and {clash}")
        interrupt_on_termination()
        with (
            target.client() as client,
            client.consumer(topic, group=group, follow=follow, auto_commit=False) as consumer,
        ):
            _consume(consumer, math.inf if limit is None else limit, as_json)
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
            emit(record_lines(records, as_json=as_json))


def _consume(consumer: Consumer, limit: float, as_json: bool) -> None:
    with GroupPrinter(consumer) as printer:
        for batch in consumer.batches(_GROUP_BATCH_RECORDS) if limit else ():
            records = batch[: int(min(limit, len(batch)))]
            limit -= len(records)
            printer.print(records, record_lines(records, as_json=as_json), last_wanted=not limit)
            if not limit:
                return
