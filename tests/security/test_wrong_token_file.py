"""An edit of the token file that takes rights away, and also makes the file wrong."""

import errno
from pathlib import Path
from unittest.mock import patch

import pytest

from quorumlog.config.credentials import FileCredentials
from quorumlog.config.grants import Right
from quorumlog.config.settings import Settings
from quorumlog.protocol.errors import Unauthenticated

PEERS = f'peer_secret = ["{"p" * 16}", "{"q" * 16}"]\n'
ADMIN = f'[tokens.admin]\nsecret = "{"a" * 16}"\nadmin = ["*"]\n'
BILLING = f'[tokens.billing]\nsecret = "{"b" * 16}"\nwrite = ["invoices.*"]\nread = [\n  "orders",\n  "refunds",\n]\n'
LEAVER = f'[tokens.leaver]\nsecret = "{"l" * 16}"\nread = ["*"]\n'
WHOLE = PEERS + ADMIN + BILLING + LEAVER


class TokenFile:
    def __init__(self, path):
        self.path = path
        path.write_text(WHOLE)
        self.credentials = FileCredentials(Settings(token_file=path))

    def edit(self, text=None):
        if text is not None:
            self.path.write_bytes(text.encode("latin-1"))
        self.credentials.refresh()
        self.credentials.refresh()

    def grant(self, letter):
        try:
            return self.credentials.keyring.grants[self.credentials.keyring.identify(letter * 16)]
        except Unauthenticated:
            return None

    def working(self):
        return "".join(letter for letter in "abln" if self.grant(letter))


@pytest.fixture
def file(tmp_path):
    return TokenFile(tmp_path / "tokens.toml")


@pytest.mark.parametrize(
    ("text", "working"),
    [
        (PEERS + ADMIN + BILLING + "oops", "ab"),
        (PEERS + ADMIN + BILLING + "[", "ab"),
        (PEERS + "# Zo\xeb has left\n" + ADMIN + BILLING, "ab"),
        (ADMIN + BILLING, "ab"),
        (PEERS.replace("]", "") + ADMIN + BILLING, "ab"),
        (PEERS + ADMIN + BILLING.replace(",\n]", ""), "ab"),
        (PEERS + ADMIN + BILLING.replace("read", "reed"), "a"),
        (PEERS + ADMIN + BILLING.replace("[tokens.billing]", "[tokens.billing"), "a"),
        (PEERS + ADMIN + BILLING.replace("[tokens.billing]", "tokens.billing]"), "a"),
        (PEERS + ADMIN + BILLING + "[tokens.leaver]\n", "ab"),
        (WHOLE.replace('secret = "l', '# secret = "l'), "ab"),
        (WHOLE.replace('secret = "l', '// secret = "l'), "ab"),
        (WHOLE.replace("tokens.leaver", "revoked.leaver"), "ab"),
        (WHOLE + "enabled = false", "ab"),
        (WHOLE + 'read = ["orders"]', "ab"),
        (WHOLE.replace("l" * 16, "n" * 16) + "oops", "ab"),
        ("", ""),
    ],
)
def test_token_that_is_taken_out_stops_working_despite_a_typo(file, text, working):
    file.edit(text)
    assert file.working() == working
    assert file.credentials.keyring.peer_secrets == [b"p" * 16, b"q" * 16]
    assert [it.kind for it in file.credentials.problems()] == ["credentials"]
    file.edit(WHOLE)
    assert (file.working(), file.credentials.problems()) == ("abl", [])


def test_wrong_file_narrows_rights_and_widens_none(file):
    billing = BILLING.replace('  "refunds",\n', "").replace("invoices.*", "*") + "monitor = true\n"
    file.edit(PEERS.replace(f'"{"p" * 16}", ', "") + ADMIN + billing + LEAVER.replace("*", "news.*") + "oops")
    names = ["orders", "refunds", "invoices.eu", "news.eu"]
    assert [name for name in names if file.grant("b").allows(Right.READ, name)] == ["orders"]
    assert [name for name in names if file.grant("b").allows(Right.WRITE, name)] == ["invoices.eu"]
    assert [name for name in names if file.grant("l").allows(Right.READ, name)] == ["news.eu"]
    assert file.grant("a").rules_cluster and not file.grant("b").monitors
    assert file.credentials.keyring.peer_secrets == [b"q" * 16]


@pytest.mark.parametrize("unreadable", [False, True])
def test_file_that_is_gone_admits_no_client_and_keeps_the_brokers_together(file, unreadable):
    file.path.unlink()
    if unreadable:
        file.path.mkdir()
    file.edit()
    assert file.working() == "" and len(file.credentials.keyring.peer_secrets) == 2


def test_running_out_of_file_descriptors_locks_nobody_out(file):
    with patch.object(Path, "read_bytes", side_effect=OSError(errno.EMFILE, "Too many open files")):
        file.edit(PEERS + ADMIN)
    assert file.working() == "abl"
    file.edit()
    assert (file.working(), file.credentials.problems()) == ("a", [])
