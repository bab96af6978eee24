"""Data goes to stdout, and everything else to stderr."""

import os
import sys
from collections.abc import Iterable, Sequence

import msgspec
import typer

from ...protocol.errors import QuorumlogError


def emit(data: bytes) -> None:
    """Write to stdout with no buffer, so that a pipe's reader sees it now and nothing is left to fail at exit."""
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]
    except BrokenPipeError:
        raise typer.Exit from None  # the reader, such as `head`, has all that it wants


def emit_line(text: str = "") -> None:
    emit(os.fsencode(text) + b"\n")


def emit_json(value: object) -> None:
    emit(msgspec.json.encode(value) + b"\n")


def emit_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row whatever the terminal's width, so that nothing is cut and `grep` finds whole rows."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(width=10_000, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    emit_line("\n".join(line.rstrip() for line in capture.get().splitlines()))


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def ask_first(question: str, otherwise: str) -> None:
    """For a command without --yes. `otherwise` says what has not happened if nobody can be asked."""
    if not sys.stdin.isatty():
        raise QuorumlogError(f"{otherwise}: there is no terminal to ask on, so pass --yes")
    typer.confirm(question, abort=True, err=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
