"""`quorumlog append`: a record for each line of a file or of stdin."""

import os
import sys
from bisect import bisect_right
from collections.abc import Iterable
from typing import Annotated

from msgspec import Struct
from typer import Argument, BadParameter, Option

from quorumlog.client.internal import cached_route
from quorumlog.client.producers import Producer
from quorumlog.protocol.columns import record_size
from quorumlog.protocol.errors import QuorumlogError, RecordRejected
from quorumlog.protocol.limits import MAX_RECORD_BYTES
from quorumlog.protocol.records import Headers
from quorumlog.tools.ingest.documents import read_documents
from quorumlog.tools.ingest.formats import WrongFormat, check_keyless_line
from quorumlog.tools.ingest.input_stream import InputStream, Stopped, open_input
from quorumlog.tools.ingest.lines import MAX_JSON_BYTES, BadLine, key_of, read_lines, record_of

from .options import TopicName, number_option
from .output import counted, tell
from .signals import interrupt_on_termination
from .target import Target, client_command

_MAX_JUMPS = 100_000


@client_command
def append(
    target: Target,
    topic: TopicName,
    file: Annotated[str, Argument(metavar="FILE", help="Standard input unless given.", show_default=False)] = "-",
    key: Annotated[str | None, Option("--key", metavar="KEY", help="The key of every record.")] = None,
    key_field: Annotated[
        str | None, Option(metavar="A.B", help="Take each record's key from this field of its JSON.")
    ] = None,
    header: Annotated[list[str] | None, Option(metavar="K=V", help="A header for every record; repeatable.")] = None,
    partition: Annotated[int | None, number_option(0, "Send every record to this partition.")] = None,
    keep_blank: Annotated[bool, Option("--keep-blank", help="Make records of blank lines too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Take whole records, as `read --json` prints them.")] = False,
    keep_partition: Annotated[
        bool, Option("--keep-partition", help="With --json, let a record's own partition outrank its key.")
    ] = False,
    split_json: Annotated[
        bool, Option("--split-json", help="Make a record of each JSON value, or of each item of an array.")
    ] = False,
    as_lines: Annotated[bool, Option("--lines", help="Make a record of each line, whatever it looks like.")] = False,
) -> None:
    """Append each line as a record.

    A key picks the partition. Without one, all lines stay on one partition, in order. The exit status is 0 only when
    every record is durable.
    """
    for flags, clash in {
        "--key and --key-field": key is not None and key_field is not None,
        "--partition and --keep-partition": partition is not None and keep_partition,
        "--split-json and --lines": split_json and as_lines,
        "--keep-blank and --json or --split-json": keep_blank and (as_json or split_json),
    }.items():
        if clash:
            raise BadParameter("they contradict each other; use only one", param_hint=flags)
    if keep_partition and not as_json:
        raise BadParameter("only the records of --json have a partition", param_hint="--keep-partition")
    headers = tuple(map(_parse_header, header or ()))
    interrupt_on_termination()
    with open_input(file) as stream, target.client() as client:
        producer = client.producer(topic)
        route = cached_route(client, topic)  # listing the topics would fail while there is no controller
        route.checked(partition or 0)  # now, since no line may come
        partitions = route.topic.partitions
        record_key = None if key is None else os.fsencode(key)
        sender = _Sender(producer, record_key, key_field, headers, partition, partitions, as_json, keep_partition)
        source = InputStream(stream, on_idle=sender.flush)  # which raises at once if a record has failed
        max_bytes = MAX_JSON_BYTES if as_json else MAX_RECORD_BYTES
        lines = read_lines(source, keep_blank=keep_blank, checked=not as_lines, max_bytes=max_bytes)
        if stream.isatty():
            tell("type a record on each line; Ctrl-D ends")
        source.stop_on_signals()
        try:
            with producer:  # leaving delivers what was sent, also after a bad line or a signal
                sender.send(read_documents(source) if split_json else lines)
        except WrongFormat as error:
            others = "" if error.converter or split_json else ", or pass --lines for a record of each line as it is"
            cure = error.cure(file, sys.argv[1:])
            raise QuorumlogError(f"{error}: {cure}{others}; {_tally(producer, topic)}") from None
        except RecordRejected as error:
            fault = f"line {sender.line_of(error.index)} was rejected: {error.reason}"
            raise QuorumlogError(f"{fault}; {_tally(producer, topic)}") from None
        except (QuorumlogError, OSError) as error:
            raise QuorumlogError(f"{error}; {_tally(producer, topic)}") from None
        except Stopped:
            tell(f"interrupted; {_tally(producer, topic)}")
            raise KeyboardInterrupt from None
        except KeyboardInterrupt:
            tell(f"interrupted; {_tally(producer, topic)}, and any that were under way may be there too")
            raise
    tell(_tally(producer, topic))


class _Sender(Struct):
    """Makes records of lines as the flags say, and remembers the line of each that is under way."""

    producer: Producer
    key: bytes | None
    key_field: str | None
    headers: Headers
    partition: int | None
    partitions: int
    as_json: bool
    keep_partition: bool
    # A record's index and its line, wherever that line does not follow the line of the record before.
    jumps: list[tuple[int, int]] = []

    def send(self, lines: Iterable[tuple[int, bytes]]) -> None:
        key, headers, partition, timestamp = self.key, self.headers, self.partition, None
        following = 0
        value: bytes | None
        for index, (number, value) in enumerate(lines):
            if number != following:
                if len(self.jumps) >= _MAX_JUMPS:
                    self.flush()
                self.jumps.append((index, number))
            following = number + 1
            if self.as_json:
                own_partition, timestamp, own_key, value, own_headers = record_of(number, value)
                key, headers = own_key if self.key is None else self.key, own_headers + self.headers
            if self.key_field is not None:
                try:
                    key = key_of(number, value or b"", self.key_field)
                except BadLine:
                    if index == 0 and value and not self.as_json:
                        check_keyless_line(value, self.key_field)
                    raise
            if self.as_json and self.partition is None:
                partition = self._place(number, own_partition, key)
            if record_size(key, value, headers) > MAX_RECORD_BYTES:
                raise BadLine(number, "is over the limit of 4 MiB for a record, once its key and headers are counted")
            self.producer.send(value, key=key, partition=partition, headers=headers, timestamp=timestamp)

    def flush(self) -> None:
        self.producer.flush()
        del self.jumps[:-1]

    def line_of(self, index: int) -> int:
        first, number = self.jumps[bisect_right(self.jumps, index, key=lambda jump: jump[0]) - 1]
        return number + index - first

    def _place(self, number: int, own: int | None, key: bytes | None) -> int | None:
        """The partition for a `--json` record. None lets its key choose, so it stays with that key's later records."""
        if own is None or (key is not None and not self.keep_partition):
            return None
        if self.keep_partition and own >= self.partitions:
            raise BadLine(number, f"is of partition {own}, and the topic has {counted(self.partitions, 'partition')}")
        return own % self.partitions


def _parse_header(text: str) -> tuple[str, bytes]:
    name, equals, value = text.partition("=")
    if not (name and equals and name.isprintable()):
        raise BadParameter(f"expected NAME=VALUE, not {text!r}", param_hint="--header")
    return name, os.fsencode(value)


def _tally(producer: Producer, topic: str) -> str:
    skipped = f", and the validator skipped {producer.skipped}" if producer.skipped else ""
    return f"appended {counted(producer.acknowledged, 'record')} to {topic}{skipped}"
