"""What a client's `token` and `tls` arguments mean, and the variables that stand in for them."""

import os
import ssl
from functools import partial

from msgspec.structs import replace

from ...protocol.errors import QuorumlogError
from ...protocol.handshake import TOKEN, ClientHello
from .surroundings import REAL_SURROUNDINGS, Surroundings
from .tls import connect_tls

TlsLike = bool | str | os.PathLike[str] | ssl.SSLContext | None


def secured(token: str | None, tls: TlsLike) -> Surroundings:
    surroundings = replace(REAL_SURROUNDINGS, hello=ClientHello(token=_token_of(token)))
    if context := _context_of(tls):
        return replace(surroundings, connect=partial(connect_tls, surroundings.connect, context))
    return surroundings


def _token_of(token: str | None) -> str | None:
    source = "the token"
    if token is None:
        token, source = os.environ.get("QUORUMLOG_TOKEN", ""), "QUORUMLOG_TOKEN"
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    token = token.removeprefix("\ufeff").strip()  # it has often been read from a file
    if token and not TOKEN.fullmatch(token):
        raise QuorumlogError(f"{source} is malformed: give one token's secret alone, in ASCII and with no space")
    return token or None


def _context_of(tls: TlsLike) -> ssl.SSLContext | None:
    if tls is None:
        tls = os.environ.get("QUORUMLOG_TLS_CA") or _is_on("QUORUMLOG_TLS")
    if isinstance(tls, ssl.SSLContext):
        return tls
    if isinstance(tls, bool):
        return ssl.create_default_context() if tls else None
    if not isinstance(tls, str | os.PathLike):
        raise TypeError(f"tls must be a bool, the path of a CA file or an ssl.SSLContext, not {type(tls).__name__}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(tls)
    except ssl.SSLError:
        raise QuorumlogError(f"{tls} holds no certificate: a CA file must be PEM, with BEGIN CERTIFICATE") from None
    except OSError as error:
        raise QuorumlogError(f"cannot read the CA file {tls}: {error.strerror}") from None
    return context


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise QuorumlogError(f"{variable} must be true or false; a CA file goes in QUORUMLOG_TLS_CA")
    return value in ("1", "true")
