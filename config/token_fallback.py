"""Works out which rights stay in force while the token file is invalid.

An edit that withdraws a right must take effect even if it breaks something else. So a token keeps only the rights that
it had and that the valid parts of the file still give it. It gains none until the whole file is valid again.
"""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .grants import Grant
from .tokens import Keyring, parse_token

_HEADER = re.compile(r"\s*\[|[^\"#=]*tokens?\.[^=]*$")  # the second is a header that has lost its bracket
_ASSIGNMENT = re.compile(r"\s*[\w.\"'-]+\s*=")


def remaining_rights(keyring: Keyring, text: str) -> Keyring:
    """`keyring` is from the last valid file, and `text` is the file as it is now."""
    tables: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    named: list[object] = []
    for statement in _valid_statements(text):
        secret, tokens = statement.get("peer_secret", []), statement.get("tokens")
        named += secret if isinstance(secret, list) else [secret]
        for name, fields in tokens.items() if isinstance(tokens, dict) else ():
            tables[name] += fields.items() if isinstance(fields, dict) else ()
    grants: dict[bytes, Grant] = {}
    duplicates: set[bytes] = set()
    for name, pairs in tables.items():
        with suppress(ValueError):
            if len(fields := dict(pairs)) == len(pairs):  # nobody knows which of two values for one key was meant
                grant, digests = parse_token(name, fields)
                duplicates |= grants.keys() & digests
                grants |= {it: grant.within(keyring.grants[it]) for it in digests if it in keyring.grants}
    # Brokers that have no secret in common cannot link up, so the last one is never given up.
    peer_secrets = [secret for secret in keyring.peer_secrets if secret.decode() in named] or keyring.peer_secrets
    return Keyring({digest: grant for digest, grant in grants.items() if digest not in duplicates}, peer_secrets)


def _valid_statements(text: str) -> Iterator[dict[str, Any]]:
    """Each assignment that is valid TOML under a valid header, as a document of its own."""
    header = ""
    lines: list[str] = []
    for line in text.splitlines():
        if _HEADER.match(line):
            header, lines = line, []
        elif _ASSIGNMENT.match(line):
            lines = [line]
        elif lines:  # a list may go on over several
            lines.append(line)
        if lines:
            with suppress(tomllib.TOMLDecodeError):
                yield tomllib.loads("\n".join([header, *lines]))
                lines = []
