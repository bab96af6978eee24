"""Gives a broker's or a gateway's process its Kafka listener, if the settings ask for one."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from random import Random

from ..config.credentials import Credentials
from ..config.settings import ListenerSettings, Settings
from ..gateway.standalone import StandaloneGateway
from ..gateway.upstream import NO_BROKER
from ..partitions.clock import Clock
from ..protocol.errors import QuorumlogError
from ..protocol.kafka_batch import INSTALL_KAFKA_EXTRA, has_kafka_extra
from .broker import Broker
from .network import TcpNetwork

Listen = Callable[[], Awaitable[None]]

logger = logging.getLogger(__name__)


@contextmanager
def kafka_listener(
    settings: ListenerSettings, server: Broker | StandaloneGateway, clock: Clock, credentials: Credentials
) -> Iterator[Listen | None]:
    """Run what it gives in a task beside the server's. Raises QuorumlogError if it cannot listen."""
    if settings.kafka is None:
        yield None
        return
    if not has_kafka_extra():
        raise QuorumlogError(f"--kafka needs the extra of that name: {INSTALL_KAFKA_EXTRA}")
    from ..gateway.kafka.listener import KafkaListener
    from ..gateway.kafka.session import Service

    broker = settings.id if isinstance(settings, Settings) else NO_BROKER
    advertised = settings.kafka_address
    assert advertised is not None
    service = Service(broker, advertised, server.admit, server.limits, clock, Random())
    with closing(TcpNetwork(settings.kafka, "--kafka")) as network:
        logger.info("Kafka's clients are taken on %s, and told of %s", settings.kafka, advertised)
        yield KafkaListener(service, network.accept, credentials).run
