"""docs/raft.md names only code that exists."""

import ast
import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
RAFT = CHECKOUT / "partitions" / "raft"
PAGE = (CHECKOUT / "docs" / "raft.md").read_text(encoding="utf-8")


def defined_names():
    """Each `module.function`, `Class`, `Class.method` and `Class.attribute`."""
    for path in RAFT.rglob("*.py"):
        for top in ast.parse(path.read_bytes()).body:
            if isinstance(top, ast.FunctionDef):
                yield f"{path.stem}.{top.name}"
            elif isinstance(top, ast.ClassDef):
                yield top.name
                yield from (f"{top.name}.{it.name}" for it in top.body if isinstance(it, ast.FunctionDef))
                assigned = (it for it in ast.walk(top) if isinstance(it, ast.Attribute) and type(it.ctx) is ast.Store)
                yield from (f"{top.name}.{it.attr}" for it in assigned if ast.unparse(it.value) == "self")


def test_every_class_and_function_that_the_page_names_exists():
    named = set(re.findall(r"`([A-Z]\w+|\w+\.(?!py`)\w+)`", PAGE))
    assert {"LeaderRole._commit", "election.deserves_vote", "AppendEntries"} <= named
    assert named - set(defined_names()) == set()


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert "roles/follower.py" in named
    assert [name for name in named if not (RAFT / name).exists() and not (CHECKOUT / name).exists()] == []
