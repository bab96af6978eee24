"""The settings are what their manual says: one that a release has taken can never be refused."""

import re
from pathlib import Path

from quorumlog.config.settings import GatewaySettings, Settings

MANUAL = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
BROKER, GATEWAY = MANUAL.split("## Broker settings")[1].split("## Gateway settings")


def test_broker_has_the_settings_and_plain_defaults_of_the_manual():
    listed = dict(re.findall(r"^\| `(\w+)` \|[^|]*\|([^|]*)\|", BROKER, re.M))
    assert listed.keys() == Settings.model_fields.keys()
    plain = {name: str(value).lower() for name, value in Settings() if isinstance(value, int | str | Path)}
    assert plain == {name: listed[name].strip(" `") for name in plain}


def test_gateway_has_the_settings_of_the_manual():
    assert set(re.findall(r"`([a-z_]+)`", GATEWAY)) == GatewaySettings.model_fields.keys()
