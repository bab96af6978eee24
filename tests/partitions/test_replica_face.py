"""Only partitions/replica drives a replica's Raft. import-linter cannot see this, since it takes no import."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_source_outside_the_replica_package_reaches_a_replicas_raft_or_applier():
    users = {
        path.parent.relative_to(ROOT).as_posix()
        for folder in ("broker", "partitions/records", "partitions/repair", "partitions/replica")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in ("raft", "applier")
    }
    assert users == {"partitions/replica"}
