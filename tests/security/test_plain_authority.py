"""An authority from plain `openssl req -x509` has no keyUsage, which Python's defaults refuse from 3.13 on."""

import ssl
import subprocess

import pytest

from quorumlog.client.security import _context_of
from quorumlog.config.certificates import TlsIdentity
from quorumlog.net.tls import _explained

pytestmark = pytest.mark.thorough

NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"


@pytest.fixture
def identity(tmp_path, monkeypatch):
    def strict_default(*arguments, real=ssl.create_default_context, **options):
        context = real(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost"
    for name, more in (("ca", ""), ("broker", leaf)):
        command = f"{NEW} -keyout {name}.key -out {name}.pem -subj /CN={name} {more}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(ssl, "create_default_context", strict_default)  # as it is on the newer Pythons
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return lambda ca: TlsIdentity(tmp_path / "broker.pem", tmp_path / "broker.key", tmp_path / "ca.pem" if ca else None)


@pytest.mark.parametrize("ca", [True, False], ids=["named", "the system's"])
def test_brokers_and_clients_take_it(identity, tmp_path, ca):
    broker = identity(ca)
    assert broker.objection("localhost") is None
    broker.peer = _context_of(tmp_path / "ca.pem" if ca else True)
    assert broker.objection("localhost") is None


def test_strict_context_of_the_callers_own_is_told_the_cure(identity):
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(back, there, server_hostname="localhost")
    for end in (client, identity(True).native.wrap_bio(there, back, True)):
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    with pytest.raises(ssl.SSLCertVerificationError) as refusal:
        client.do_handshake()
    assert "VERIFY_X509_STRICT" in str(_explained(refusal.value))
