"""Which tokens may back up and restore."""

import pytest

from quorumlog import Client
from quorumlog.tools.local_cluster import free_ports
from tests.processes.support import MAX_WAIT_S, call, failure, started, values

pytestmark = pytest.mark.thorough

RIGHTS = {
    "admin": 'admin = ["*"]',
    "backup": 'read = ["*"]\ngroups = ["*"]',
    "no-groups": 'read = ["*"]',
    "one-topic": 'admin = ["t"]\ngroups = ["*"]',
    "blind": 'read = ["other"]\ngroups = ["*"]',
}


def test_backup_needs_to_see_everything_and_restore_needs_an_admin(tmp_path):
    tables = (f'[tokens.{name}]\nsecret = "{name:x<20}"\n{rights}\n' for name, rights in RIGHTS.items())
    (tmp_path / "tokens.toml").write_text("".join(tables))
    server = f"127.0.0.1:{free_ports(1)[0]}"

    def acting(name, command):
        (tmp_path / name).write_text(f"{name:x<20}")
        return command, tmp_path / "saved", "--token-file", tmp_path / name

    with (
        started("serve", "--listen", server, "--token-file", "tokens.toml", cwd=tmp_path),
        Client(server, timeout=MAX_WAIT_S, token=f"{'admin':x<20}") as log,
    ):
        log.append(log.create_topic("t").name, b"kept")
        call(*acting("backup", "backup"), server=server)
        for name in "no-groups", "one-topic", "blind":
            assert "may not back up" in failure(*acting(name, "backup"), "--prune", by=call, server=server)
        log.delete_topic("t")
        for name in "backup", "one-topic":
            assert 'admin = ["*"]' in failure(*acting(name, "restore"), by=call, server=server)
        assert log.topics() == []
        call(*acting("admin", "restore"), server=server)
        assert values(log, "t") == [b"kept"]
