import pytest
from msgspec.structs import replace

from quorumlog.broker.process.broker import Broker
from tests.simulation import machine

from .keys import SECRETS
from .rig import Rig


@pytest.fixture
def rig(tmp_path, monkeypatch, caplog):
    """Gives the simulated brokers TLS and a token file."""
    rig = Rig(tmp_path)

    def secured(settings, raft, seams, validator):
        return Broker(settings, raft, replace(seams, credentials=rig.credentials[settings.id]), validator)

    monkeypatch.setattr(machine, "Broker", secured)
    yield rig
    said = "\n".join(record.getMessage() for record in caplog.get_records("call"))
    assert not [secret for secret in SECRETS if secret in said]
