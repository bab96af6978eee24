"""`quorumlog append`: a record for each line of a file or of stdin."""

import os
from io import BufferedReader
from typing import Annotated

from typer import Argument, BadParameter, Option

from ... import Producer
from ...protocol.columns import record_size
from ...protocol.errors import QuorumlogError
from ...protocol.limits import MAX_RECORD_BYTES
from ...protocol.records import Headers
from .lines import BadLine, key_of, read_lines
from .options import TopicName, check_number
from .output import counted, tell
from .target import Target, client_command

_STDIN = 0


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
    partition: Annotated[
        int | None, Option(min=0, callback=check_number, metavar="N", help="Send every record to this partition.")
    ] = None,
    keep_blank: Annotated[bool, Option("--keep-blank", help="Make records of blank lines too.")] = False,
) -> None:
    """Append each line as a record.

    A key picks the partition. Without one, all lines stay on one partition, in order. The exit status is 0 only when
    every record is durable.
    """
    if key is not None and key_field is not None:
        raise BadParameter("both give the key; use only one", param_hint="--key and --key-field")
    headers = tuple(map(_parse_header, header or ()))
    record_key = None if key is None else os.fsencode(key)
    with _open(file) as stream, target.client() as client:
        producer = client.producer(topic)
        if stream.isatty():
            tell("type a record on each line; Ctrl-D ends")
        try:
            with producer:  # leaving delivers what was sent, also after a bad line
                for number, value in read_lines(stream, keep_blank=keep_blank):
                    if key_field is not None:
                        record_key = key_of(number, value, key_field)
                    if record_key or headers:
                        _check_size(number, record_key, value, headers)
                    producer.send(value, key=record_key, partition=partition, headers=headers)
        except (QuorumlogError, OSError) as error:
            raise QuorumlogError(f"{error}; {_tally(producer, topic)}") from None
        except KeyboardInterrupt:
            tell(f"interrupted; {_tally(producer, topic)}, and any that were under way may be there too")
            raise
    tell(_tally(producer, topic))


def _open(file: str) -> BufferedReader:
    try:
        return open(_STDIN, "rb", closefd=False) if file == "-" else open(file, "rb")
    except OSError as error:
        raise QuorumlogError(f"cannot read {file}: {error.strerror}") from None


def _parse_header(text: str) -> tuple[str, bytes]:
    name, equals, value = text.partition("=")
    if not (name and equals and name.isprintable()):
        raise BadParameter(f"expected NAME=VALUE, not {text!r}", param_hint="--header")
    return name, os.fsencode(value)


def _check_size(number: int, key: bytes | None, value: bytes, headers: Headers) -> None:
    if record_size(key, value, headers) > MAX_RECORD_BYTES:
        raise BadLine(number, "is over the limit of 4 MiB for a record, once its key and headers are counted")


def _tally(producer: Producer, topic: str) -> str:
    skipped = f", and the validator skipped {producer.skipped}" if producer.skipped else ""
    return f"appended {counted(producer.acknowledged, 'record')} to {topic}{skipped}"
