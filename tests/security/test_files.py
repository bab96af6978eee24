"""The token file, certificates, and the settings and arguments that name them."""

import re
import subprocess
from pathlib import Path

import pytest
import trustme

from quorumlog import AsyncClient, QuorumlogError
from quorumlog.broker.process.securing import as_client
from quorumlog.config.credentials import Credentials, FileCredentials
from quorumlog.config.grants import Grant, Right
from quorumlog.config.loader import SettingsError, load_gateway_settings, load_settings
from quorumlog.config.settings import Settings
from quorumlog.config.tokens import load_keyring
from tests.processes.support import call, failure

from .keys import PEER_SECRET, RIGHTS, TOKENS, Keys, token_file
from .rig import HOSTS, credentials_of

SECRET = TOKENS["root"]
TABLE = f'[tokens.a]\nsecret = "{SECRET}"\n'


@pytest.fixture
def keys(tmp_path):
    return Keys(tmp_path, HOSTS)


def test_star_is_the_only_wildcard():
    grant = Grant("t", read=["a.*", "b"], write=["*-in"], groups=["g[1]?"])
    names = ["a.", "a.x", "ax", "b", "bb", "ab", "x-in", "x-inn"]
    assert [name for name in names if grant.allows(Right.READ, name)] == ["a.", "a.x", "b"]
    assert [name for name in names if grant.allows(Right.WRITE, name)] == ["x-in"]
    assert [name for name in ["", *names] if grant.allows(Right.ADMIN, name)] == []
    assert grant.may_use("g[1]?") and not grant.may_use("g1x")


def test_files_as_windows_saves_them_are_the_same(keys):
    clean = credentials_of(keys)
    for file in (keys.tokens, keys.ca, keys.cert, keys.key):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    saved = credentials_of(keys)
    assert saved.identity.certificate == clean.identity.certificate and saved.identity.objection(HOSTS[0]) is None
    assert saved.keyring.grants.keys() == clean.keyring.grants.keys()
    assert saved.keyring.peer_secrets == [PEER_SECRET.encode()]
    AsyncClient(tls=keys.ca)


def test_token_with_two_secrets_is_known_by_either(keys):
    keys.tokens.write_text(f'[tokens.a]\nsecret = ["{SECRET}", "{PEER_SECRET}"]')
    keyring = load_keyring(keys.tokens)
    assert {keyring.grants[keyring.identify(secret)].name for secret in (SECRET, PEER_SECRET)} == {"a"}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "it has no token"),
        (SECRET, "not valid TOML"),
        (f'{SECRET} = "admin"', "top level has an unknown key"),
        (f'[tokens]\n{SECRET} = "admin"', "Expected `object`"),
        (f'[tokens.a]\nsecret = "{SECRET} "', "with no space"),
        ('[tokens.a]\nsecret = "short"', "must be 16 to 512"),
        ('[tokens.a]\nread = ["t"]', "token a: .* missing required field `secret`"),
        (TABLE + 'reed = ["t"]', "did you mean read"),
        (TABLE + 'read = "t"', "token a: Expected `array`"),
        (TABLE + 'read = ["t, u"]', "no topic can match"),
        (TABLE + f'peer_secret = "{PEER_SECRET}"', "move it above"),
        (TABLE + TABLE.replace(".a", ".b"), "token b has the same secret as token a"),
        (f'peer_secret = "{SECRET}"\n{TABLE}', "the same secret as peer_secret"),
    ],
)
def test_wrong_token_file_is_refused_without_quoting_a_secret(tmp_path, text, reason):
    (file := tmp_path / "tokens.toml").write_text(text)
    with pytest.raises(SettingsError, match=reason) as error:
        load_keyring(file)
    assert str(file) in str(error.value) and SECRET not in str(error.value)


def test_several_brokers_need_a_peer_secret(keys):
    keys.tokens.write_text(TABLE)
    FileCredentials(Settings(token_file=keys.tokens))
    for others in {"peers": "1=a:1,2=b:1"}, {"join": "b:1"}:
        with pytest.raises(SettingsError, match="has no peer_secret"):
            FileCredentials(Settings(token_file=keys.tokens, **others))


def test_wrong_certificate_files_are_named(keys, tmp_path):
    other = Keys(tmp_path / "other", HOSTS)
    for change, reason in (
        ({"tls_key": other.key}, "KEY_VALUES_MISMATCH"),
        ({"tls_key": keys.cert}, "give --tls-key the PEM key"),
        ({"tls_key": tmp_path / "absent"}, "cannot read the --tls-key file"),
        ({"tls_cert": keys.key}, "--tls-cert file .* holds no certificate"),
        ({"tls_ca": keys.tokens}, "--tls-ca file .* holds no certificate"),
    ):
        with pytest.raises(SettingsError, match=reason):
            credentials_of(keys, **change)


def test_change_is_taken_once_it_stands_still_and_a_wrong_one_is_logged_once(keys, caplog):
    credentials = credentials_of(keys)
    identity = credentials.identity
    for damage, reason in (
        (lambda: keys.tokens.write_text("["), "not valid TOML"),
        (lambda: keys.tokens.write_text(TABLE), "has no peer_secret"),
        (keys.tokens.unlink, "cannot read the token file"),
        (lambda: keys.issue(trustme.CA()), "other brokers would refuse"),
    ):
        caplog.clear()
        damage()
        for _ in range(4):
            credentials.refresh()
        assert [reason in message for message in caplog.messages] == [True]
    keys.tokens.write_text(token_file({"root": RIGHTS["root"]}))
    keys.issue(keys.authority)
    credentials.refresh()
    assert (credentials.keyring.grants, credentials.identity) == ({}, identity)
    credentials.refresh()
    assert len(credentials.keyring.grants) == 1 and credentials.identity.certificate != identity.certificate


@pytest.mark.parametrize("listener", ["listen", "http"])
def test_listening_beyond_loopback_takes_tls_and_tokens(listener):
    beyond = {"listen": "127.0.0.1:7470", listener: "broker.example:7460"}
    tls, tokens = {"tls_cert": "c", "tls_key": "k"}, {"token_file": "t"}
    for load, flags, missing in (
        (load_settings, tls, "add --token-file,"),
        (load_settings, tokens, "add --tls-cert, --tls-key,"),
        (load_gateway_settings, {}, "add --tls-cert, --tls-key,"),
    ):
        with pytest.raises(SettingsError, match=missing):
            load(None, beyond | flags)
    assert load_settings(None, beyond | tls | tokens) and load_gateway_settings(None, beyond | tls)


def test_gateway_beyond_loopback_says_so_to_brokers():
    def exposed(**flags):
        settings = load_gateway_settings(None, {"listen": "127.0.0.1:7470", "tls_cert": "c", "tls_key": "k"} | flags)
        return as_client(settings, Credentials()).hello.exposed

    assert exposed(listen="gateway.example:1") and exposed(http="gateway.example:1")
    assert not exposed() and not exposed(listen="gateway.example:1", insecure=True)


@pytest.mark.thorough
def test_manual_makes_files_that_brokers_accept(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/security.md").read_text()
    monkeypatch.chdir(tmp_path)
    for script in re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)[:2]:
        subprocess.run(["bash", "-e", "-c", script], check=True)
    files = {"tls_cert": "broker-1.pem", "tls_key": "broker-1.key", "tls_ca": "ca.pem", "token_file": "tokens.toml"}
    credentials = FileCredentials(Settings(**files))
    assert credentials.identity.objection("localhost") is None
    key = credentials.keyring.identify(Path("billing.token").read_text().strip())
    assert credentials.keyring.grants[key].name == "billing"


def test_client_takes_its_token_from_the_environment_and_never_quotes_it(keys, monkeypatch):
    monkeypatch.setenv("QUORUMLOG_TOKEN", f"{SECRET}\r\n")
    assert AsyncClient()._dependencies.hello.token == SECRET
    assert AsyncClient(token="")._dependencies.hello.token is None
    with pytest.raises(QuorumlogError, match="malformed") as error:
        AsyncClient(token=f"Bearer {SECRET}")
    said = [str(error.value)]
    for file, reason in ((keys.tokens, "one token's secret"), (SECRET, "give the path of a file")):
        said.append(failure("status", "--token-file", file, by=call, server="127.0.0.1:1"))
        assert reason in said[-1]
    assert SECRET not in str(said)
