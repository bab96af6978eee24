"""A process's certificate, key and authorities, as a TLS context for each use."""

import re
import ssl
from contextlib import suppress
from pathlib import Path

from .loader import SettingsError, read_text

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


class TlsIdentity:
    """The TLS contexts of a process that has a certificate.

    `native` serves Quorumlog's own port, and `peer` dials other brokers. `public` serves HTTP and Kafka, and never asks
    for a client's certificate, since a browser would prompt for one.
    """

    def __init__(self, cert: Path, key: Path, ca: Path | None) -> None:
        self.public = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.native = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # not the default one: see `trusting`
        self.peer = trusting(ca)
        self.asks_peers = ca is not None  # for a certificate. Those from public authorities lack clientAuth.
        if ca:
            _trust(self.native, ca)
            self.native.verify_mode = ssl.CERT_OPTIONAL
        chain = _read_pem(cert, "--tls-cert")
        for context in (self.public, self.native, self.peer) if ca else (self.public, self.native):
            _load_key(context, cert, key)
        self.native.num_tickets = 0  # nothing here resumes a session
        try:
            self.certificate = ssl.PEM_cert_to_DER_cert(_PEM.findall(chain)[0])
        except ValueError:
            raise _damaged(cert) from None

    def objection(self, host: str) -> str | None:
        """Why another broker with these same files would refuse this one, found by shaking hands in memory."""
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = self.peer.wrap_bio(back, there, server_hostname=host), self.native.wrap_bio(there, back, True)
        try:
            for end in ends * 3:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLCertVerificationError as error:
            return error.verify_message.rstrip(".")
        except ssl.SSLError as error:
            return str(error)
        return None


def trusting(ca: Path | None) -> ssl.SSLContext:
    """A context for dialling, which trusts only the authorities in `ca`, or without it the system's.

    It avoids `create_default_context`, which from Python 3.13 refuses an authority made by plain `openssl req -x509`.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca:
        _trust(context, ca)
    else:
        context.load_default_certs()
    return context


def _trust(context: ssl.SSLContext, ca: Path) -> None:
    try:
        context.load_verify_locations(cadata=_read_pem(ca, "--tls-ca"))
    except ssl.SSLError:
        raise _damaged(ca) from None


def _damaged(file: Path) -> SettingsError:
    return SettingsError(f"a certificate in {file} is damaged: copy the file again")


def _read_pem(file: Path, flag: str) -> str:
    if found := _PEM.findall(read_text(file, f"{flag} file")):
        return "\n".join(found).encode("ascii", "replace").decode()
    raise SettingsError(f"the {flag} file {file} holds no certificate: it must be PEM, with BEGIN CERTIFICATE")


def _load_key(context: ssl.SSLContext, cert: Path, key: Path) -> None:
    def refuse_to_prompt() -> str:
        raise SettingsError(f"the key {key} has a passphrase: `openssl pkey -in {key} -out FILE` takes it off")

    try:
        context.load_cert_chain(cert, key, refuse_to_prompt)
    except ssl.SSLError as error:
        cause = error.reason or "not PEM"
        raise SettingsError(
            f"cannot use the key {key} with {cert} ({cause}): give --tls-key the PEM key of that certificate"
        ) from None
    except OSError as error:
        raise SettingsError(f"cannot read the --tls-key file {key}: {error.strerror}") from None
