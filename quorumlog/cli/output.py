"""Data goes to stdout, and everything else to stderr. Any text may hold a user's, so control characters are escaped."""

import os
import select
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import UnsupportedOperation

import msgspec
import typer

from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.json_records import json_record
from quorumlog.protocol.records import Record
from quorumlog.protocol.text import printable, printable_json, printable_lines


def emit(data: bytes) -> None:
    """Write to stdout with no buffer, so that a pipe's reader sees it now and nothing is left to fail at exit."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]
        except BlockingIOError:  # whoever made the pipe left it non-blocking, as Node.js does
            select.select([], [sys.stdout], [])
        except (BrokenPipeError, ConnectionResetError):
            raise typer.Exit from None  # the reader, such as `head`, has all that it wants
        except OSError as error:
            raise QuorumlogError(f"cannot write the output: {error.strerror}") from None


def emit_line(text: str = "", *more: str) -> None:
    """A line for each argument. A line feed at either end of one makes a blank line, and any other is escaped."""
    for line in text, *more:
        inner = line.strip("\n")
        emit(os.fsencode(line.replace(inner, printable(inner), 1)) + b"\n")


def emit_json(value: object) -> None:
    emit(printable_json(msgspec.json.encode(value).decode()).encode() + b"\n")


def emit_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row whatever the terminal's width, so that nothing is cut and `grep` finds whole rows."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(width=10_000, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    emit(b"".join(os.fsencode(line.rstrip()) + b"\n" for line in capture.get().splitlines()))


def record_lines(records: Sequence[Record], *, as_json: bool) -> bytes:
    """What to `emit` for these records. A pipe or a file gets the exact bytes, and a terminal gets escapes."""
    if as_json:
        data = msgspec.json.Encoder().encode_lines(map(json_record, records))
    else:
        data = b"\n".join([*(record.value or b"" for record in records), b""])
    if not sys.stdout.isatty():
        return data
    return (printable_json if as_json else printable_lines)(data.decode(errors="backslashreplace")).encode()


def tell(message: str) -> None:
    """One line on stderr."""
    with suppress(UnsupportedOperation):  # it is no file
        select.select([], [sys.stderr], [])  # it may be the same full, non-blocking pipe as stdout
    with suppress(OSError):  # a terminal that has closed must not stop the cleaning up
        print(printable(message), file=sys.stderr, flush=True)


def ask_first(question: str, otherwise: str) -> None:
    """For a command without --yes. `otherwise` says what has not happened if nobody can be asked."""
    if not sys.stdin.isatty():
        raise QuorumlogError(f"{otherwise}: there is no terminal to ask on, so pass --yes")
    typer.confirm(printable(question), abort=True, err=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
