"""What the tests of joining, leaving and returning brokers share."""

from quorumlog.protocol.ids import CATALOG
from tests.simulation.recovery import unrest


def catalog_of(cluster):
    """As it has committed."""
    return cluster.referee.ledgers[CATALOG].machine.state


async def at_rest(cluster):
    await cluster.until(lambda: not next(unrest(cluster), None))


async def values(log, topic="t", **options):
    return [record.value async for record in log.read(topic, **options)]
