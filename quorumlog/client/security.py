"""What a client's `token`, `tls` and `insecure` arguments mean, and the variables that stand in for them."""

import os
import ssl
from functools import partial

from msgspec.structs import replace

from quorumlog.net.handshake import TOKEN
from quorumlog.net.tls import connect_tls
from quorumlog.protocol.errors import QuorumlogError

from .dependencies import REAL_DEPENDENCIES, ClientDependencies

TlsLike = bool | str | os.PathLike[str] | ssl.SSLContext | None


def secured(token: str | None, tls: TlsLike, insecure: bool | None = None) -> ClientDependencies:
    dependencies, token = REAL_DEPENDENCIES, _token_of(token)
    if not isinstance(insecure, bool | None):  # the text "false" would count as true
        raise TypeError(f"insecure must be a bool, not {type(insecure).__name__}")
    if context := _context_of(tls):
        connect = partial(connect_tls, dependencies.connect, context)
        dependencies = replace(dependencies, connect=connect, connect_with_token=None)
    elif token and (_is_on("QUORUMLOG_INSECURE") if insecure is None else insecure):
        dependencies = replace(dependencies, connect_with_token=None)
    return dependencies.with_token(token)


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
        tls = os.environ.get("QUORUMLOG_TLS_CA") or _is_on("QUORUMLOG_TLS", "; a CA file goes in QUORUMLOG_TLS_CA")
    if isinstance(tls, ssl.SSLContext):
        return tls
    if tls is False:
        return None
    if not isinstance(tls, bool | str | os.PathLike):
        raise TypeError(f"tls must be a bool, the path of a CA file or an ssl.SSLContext, not {type(tls).__name__}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the default one is stricter from Python 3.13 on
    if isinstance(tls, bool):
        context.load_default_certs()
        return context
    try:
        context.load_verify_locations(tls)
    except ssl.SSLError:
        raise QuorumlogError(f"{tls} holds no certificate: a CA file must be PEM, with BEGIN CERTIFICATE") from None
    except OSError as error:
        raise QuorumlogError(f"cannot read the CA file {tls}: {error.strerror}") from None
    return context


def _is_on(variable: str, hint: str = "") -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise QuorumlogError(f"{variable} must be true or false{hint}")
    return value in ("1", "true")
