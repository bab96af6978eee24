"""Control characters in users' text reach no terminal, and a pipe still gets a record's exact bytes."""

import json
import logging
import os
import pty
import sys
import threading
import tty
from contextlib import suppress

import pytest

from quorumlog import Record, Rejected
from quorumlog.cli import app, output

HOSTILE = "[red]é\x1b]0;title\x07\x9b2J\r\x7f\u202e\nforged"
SHOWN = r"[red]é\x1b]0;title\x07\x9b2J\r\x7f\u202e\nforged"
RECORD = Record("t", 0, 0, 1, HOSTILE.encode(), b"\x9b\t" + HOSTILE.encode(), ((HOSTILE, b""),))


@pytest.fixture
def on_terminal(monkeypatch):
    """Runs a function with stdout and stderr on a terminal, and gives what that was sent."""

    def run(action):
        screen, device = pty.openpty()
        tty.setraw(device)
        with open(device, "w") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            action()
            print("END", file=terminal, flush=True)
            shown = b""
            while not shown.endswith(b"END\n"):
                shown += os.read(screen, 65536)
        os.close(screen)
        return shown.decode().removesuffix("END\n")

    return run


def test_lines_messages_and_tables_show_it_as_text(on_terminal):
    assert on_terminal(lambda: output.tell(HOSTILE)) == f"{SHOWN}\n"
    assert on_terminal(lambda: output.emit_line(f"\n{HOSTILE}\n", "next")) == f"\n{SHOWN}\n\nnext\n"
    assert on_terminal(lambda: output.emit_table(["member"], [[HOSTILE]])).splitlines()[1:] == [SHOWN]


def test_json_keeps_its_value(on_terminal):
    shown = on_terminal(lambda: output.emit_json([HOSTILE]))
    assert shown[:-1].isprintable() and json.loads(shown) == [HOSTILE]
    shown = on_terminal(lambda: output.emit(output.record_lines([RECORD], as_json=True)))
    assert shown[:-1].isprintable() and json.loads(shown)["key"] == HOSTILE


def test_values_are_escaped_for_a_terminal_alone(on_terminal, capfdbinary):
    def read():
        output.emit(output.record_lines([RECORD], as_json=False))

    assert on_terminal(read) == "\\x9b\t" + SHOWN.replace(r"\n", "\n") + "\n"
    read()
    assert capfdbinary.readouterr().out == RECORD.value + b"\n"


@pytest.mark.parametrize("kind", [Rejected, ValueError])
def test_errors_tracebacks_and_warnings_show_it_as_text(on_terminal, monkeypatch, kind):
    def fail(**_):
        logging.lastResort.handle(logging.makeLogRecord({"msg": HOSTILE, "levelno": logging.WARNING}))
        raise kind(HOSTILE)

    def main():
        with suppress(SystemExit):
            app.main()

    monkeypatch.setattr(app, "app", fail)
    shown = on_terminal(main)
    assert shown.count(r"\x1b]0;title") == 2 and shown.replace("\n", "").isprintable()


def test_output_waits_for_a_full_non_blocking_pipe(monkeypatch):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    data, received = os.urandom(2_000_000), []
    with open(reading, "rb") as source:
        reader = threading.Thread(target=lambda: received.append(source.read()))
        reader.start()
        with open(writing, "w") as pipe, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", pipe)
            output.emit(data)
        reader.join()
    assert received == [data]
