"""Users' text cannot forge a line of the log."""

import json
import logging
import re
import sys

from quorumlog.broker.process.logs import JsonFormatter, TextFormatter

FORGERY = "地震\n2026-03-01T09:30:00.000Z ERROR forged\r\x1b[2K\u2028\x85\u202e\udcff"


def failure_record():
    try:
        raise ValueError(FORGERY)
    except ValueError:
        return logging.LogRecord("quorumlog", logging.WARNING, "", 0, "group %s", (FORGERY,), sys.exc_info())


def test_only_a_real_record_begins_at_the_margin():
    first, *rest = TextFormatter().format(failure_record()).splitlines()
    escaped = r"地震\n2026-03-01T09:30:00.000Z ERROR forged\r\x1b[2K\u2028\x85\u202e\udcff"
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z WARNING group " + re.escape(escaped), first)
    assert "Traceback" in rest[0]
    assert all(line.startswith("    ") and line.isprintable() for line in rest)


def test_json_is_one_line_that_keeps_the_text():
    line = JsonFormatter().format(failure_record())
    fields = json.loads(line)
    assert line.isprintable()
    assert (fields["level"], fields["message"]) == ("warning", f"group {FORGERY}")
    assert fields["exception"].endswith(FORGERY)
