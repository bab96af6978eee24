"""The variables that Kubernetes and Docker make from the name of a Service or a link."""

import pytest

from quorumlog.config.loader import SettingsError, load_gateway_settings, load_settings

VARIABLES = {
    "SERVICE_HOST": "10.0.0.7",
    "SERVICE_PORT": "7460",
    "SERVICE_PORT_NATIVE_TLS": "7460",
    "PORT": "tcp://10.0.0.7:7460",
    "PORT_7460_TCP": "tcp://10.0.0.7:7460",
    "PORT_7460_TCP_PROTO": "tcp",
    "PORT_7460_TCP_PORT": "7460",
    "PORT_7460_TCP_ADDR": "10.0.0.7",
    "PORT_7460_UDP_PORT_START": "7460",
    "NAME": "/web/quorumlog",
    "ENV_QUORUMLOG_DATA": "/var/lib/quorumlog",
}


@pytest.fixture(autouse=True)
def services(monkeypatch):
    for service in ("QUORUMLOG", "QUORUMLOG_HTTP", "QUORUMLOG_KAFKA", "QUORUMLOG_BROKERS", "QUORUMLOG_0"):
        for name, value in VARIABLES.items():
            monkeypatch.setenv(f"{service}_{name}", value)


def test_variables_of_services_change_nothing(monkeypatch):
    loaded = load_settings(), load_gateway_settings(None, {"listen": "127.0.0.1:7470"})
    monkeypatch.undo()
    assert loaded == (load_settings(), load_gateway_settings(None, {"listen": "127.0.0.1:7470"}))


@pytest.mark.parametrize("name", ["PORT", "HTTP_PORT", "TOPIC_NAME", "LISTN", "ENVIRONMENT", "TLS_ENV_CA", "SERVICE"])
def test_mistyped_setting_is_still_caught_among_them(monkeypatch, name):
    monkeypatch.setenv(f"QUORUMLOG_{name}", "7460")
    with pytest.raises(SettingsError, match=f"QUORUMLOG_{name} is not a setting"):
        load_settings()
