"""Fetches the peers' servers, and says what is missing."""

import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .errors import BenchmarkError
from .processes import Children

_NATS_MODULE = "github.com/nats-io/nats-server/v2@v2.15.3"
_KAFKA_POM = Path(__file__).with_name("pom.xml")
_FETCH = "run `python -m benchmarks fetch`"
_INSTALL = "run `pip install '.[bench]'`"


class Peers:
    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self.nats_server = self._directory / "nats-server"
        self.kafka_jars = self._directory / "kafka"

    def nats_missing(self) -> str | None:
        if not self.nats_server.exists():
            return f"no nats-server; {_FETCH}"
        return None if find_spec("nats") else f"no nats-py; {_INSTALL}"

    def kafka_missing(self) -> str | None:
        if not any(self.kafka_jars.glob("kafka-tools-[0-9]*.jar")):
            return f"no Kafka jars; {_FETCH}"
        if not shutil.which("java"):
            return "no java on PATH; install Java 17 or later"
        return None if find_spec("confluent_kafka") else f"no confluent-kafka; {_INSTALL}"

    def fetch_nats(self) -> None:
        _call(["go", "install", _NATS_MODULE], GOBIN=str(self._directory))

    def fetch_kafka(self) -> None:
        # Moved into place whole, so that the class path never has half of the jars, or those of two versions.
        partial = self.kafka_jars.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
        _call(["mvn", "--batch-mode", "--quiet", "--file", str(_KAFKA_POM), *goal])
        shutil.rmtree(self.kafka_jars, ignore_errors=True)
        partial.rename(self.kafka_jars)


def java_command(jars: Path, main_class: str) -> list[str]:
    """For one of Kafka's tools."""
    return [
        "java",
        "-XX:-UsePerfData",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        "-cp",
        f"{jars}/*",
        main_class,
    ]


def _call(command: Sequence[str], **variables: str) -> None:
    if not shutil.which(command[0]):
        raise BenchmarkError(f"`{command[0]}` is not on PATH; install it and fetch again")
    with Children() as children:
        if children.spawn(command, env=os.environ | variables).wait() != 0:
            raise BenchmarkError(f"`{' '.join(command)}` failed")
