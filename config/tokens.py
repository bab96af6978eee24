"""The token file: who may do what, and the secret that brokers share. No message here quotes a secret."""

import difflib
import hashlib
import hmac
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from quorumlog.net.handshake import TOKEN
from quorumlog.protocol.errors import Unauthenticated

from .grants import Grant
from .loader import SettingsError, read_text

MIN_SECRET_CHARACTERS = 16

_NAME = re.compile(r"[A-Za-z0-9._-]{1,64}")
_TOPIC_PATTERN = re.compile(r"[A-Za-z0-9._*-]+")


class _Token(Struct):
    secret: str | list[str]
    read: list[str] = []
    write: list[str] = []
    admin: list[str] = []
    groups: list[str] = []
    monitor: bool = False


class _TokenFile(Struct):
    peer_secret: str | list[str] = []
    tokens: dict[str, dict[str, Any]] = {}


class Keyring:
    """The grant of each token, by its digest, and the peer secrets. There are several of those during a rotation."""

    def __init__(self, grants: dict[bytes, Grant], peer_secrets: list[bytes]) -> None:
        self.grants = grants
        self.peer_secrets = peer_secrets

    def identify(self, token: str | None) -> bytes:
        """The token's key in `grants`. It compares in constant time, so that timing reveals no secret."""
        if not token:
            raise Unauthenticated(
                "the cluster needs a token, and none was given: pass --token-file or set QUORUMLOG_TOKEN"
                " (token= in Python, Authorization: Bearer over HTTP)"
            )
        digest = _digest(token)
        if not sum(hmac.compare_digest(digest, known) for known in self.grants):
            raise Unauthenticated("the token is not in the brokers' token file")
        return digest


def load_keyring(file: Path) -> Keyring:
    text = read_text(file, "token file")
    try:
        return parse_keyring(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"the token file {file} is not valid TOML: {error}") from None
    except ValueError as error:
        raise SettingsError(f"the token file {file} is wrong: {error}") from None


def parse_keyring(text: str) -> Keyring:
    table = tomllib.loads(text)
    _check_keys(table, _TokenFile.__struct_fields__, "its top level")
    whole = msgspec.convert(table, _TokenFile)
    if not whole.tokens:
        raise ValueError('it has no token: add [tokens.NAME] with secret = "..." and its rights')
    peer_secrets = _secrets(whole.peer_secret, "peer_secret")
    owners = dict.fromkeys(map(_digest, peer_secrets), "peer_secret")
    grants = {}
    for name, fields in whole.tokens.items():
        grant, digests = parse_token(name, fields)
        for digest in digests:
            if digest in owners:
                raise ValueError(f"token {name} has the same secret as {owners[digest]}: give each one of its own")
            owners[digest], grants[digest] = f"token {name}", grant
    return Keyring(grants, [secret.encode() for secret in peer_secrets])


def parse_token(name: str, fields: dict[str, Any]) -> tuple[Grant, list[bytes]]:
    """Its rights, and the digests of its secrets. Raises ValueError."""
    if not _NAME.fullmatch(name):
        raise ValueError("a token's name must be 1 to 64 characters from A-Za-z0-9._-")
    if "peer_secret" in fields:
        raise ValueError(f"peer_secret is inside [tokens.{name}]: move it above the first table")
    _check_keys(fields, _Token.__struct_fields__, f"token {name}")
    try:
        token = msgspec.convert(fields, _Token)
    except msgspec.ValidationError as error:
        raise ValueError(f"token {name}: {error}") from None
    if not all(map(_TOPIC_PATTERN.fullmatch, [*token.read, *token.write, *token.admin])):
        raise ValueError(f'token {name} has a pattern that no topic can match: list names or patterns, as ["a", "b.*"]')
    grant = Grant(
        name, read=token.read, write=token.write, admin=token.admin, groups=token.groups, monitor=token.monitor
    )
    return grant, list(map(_digest, _secrets(token.secret, f"the secret of token {name}")))


def _secrets(given: str | list[str], what: str) -> list[str]:
    secrets = [given] if isinstance(given, str) else given
    if not all(len(secret) >= MIN_SECRET_CHARACTERS and TOKEN.fullmatch(secret) for secret in secrets):
        raise ValueError(
            f"{what} must be {MIN_SECRET_CHARACTERS} to 512 ASCII characters with no space: "
            "`openssl rand -hex 32` makes one"
        )
    return secrets


def _check_keys(keys: Iterable[str], known: tuple[str, ...], where: str) -> None:
    for key in keys:
        if key not in known:  # it is not quoted, since it may be a secret in the wrong place
            close = difflib.get_close_matches(key.lower(), known, n=1)
            cure = f"did you mean {close[0]}?" if close else f"the keys there are {', '.join(known)}"
            raise ValueError(f"{where} has an unknown key: {cure}")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
