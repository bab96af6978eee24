"""An operator who adds and removes brokers, rebalances, changes replica counts, and has second thoughts."""

from contextlib import suppress

from quorumlog import OutcomeUnknown, Rejected, Unavailable
from quorumlog.client.internal import send_request
from quorumlog.protocol.requests import CancelMoves, Rebalance, RemoveBroker

_MOST_JOINS = 2


async def change_members(world, log):
    cluster, random = world.cluster, world.random
    with suppress(Unavailable, OutcomeUnknown, Rejected):
        match random.choice(["join", "join", "remove", "remove", "rebalance", "replicas", "cancel"]):
            case "join" if len(cluster.machines) < cluster.shape.brokers + _MOST_JOINS:
                world.keep_running(cluster.add())
                cluster.trace.count("broker joined")
            case "remove":
                broker = random.choice(cluster.brokers)
                world.note("remove", broker)
                for topic in world.topics if 1 < len(cluster.brokers) <= 3 else ():
                    await log.alter_topic(topic.name, replicas=max(1, len(cluster.brokers) - 1))  # one may have left
                await send_request(log, RemoveBroker(broker))
            case "rebalance" | "join":
                if (await send_request(log, Rebalance())).moves:
                    cluster.trace.count("rebalance begun")
            case "replicas":
                await log.alter_topic(random.choice(world.topics).name, replicas=random.randint(1, 3))
            case "cancel":
                if (await send_request(log, CancelMoves())).moves:
                    cluster.trace.count("moves cancelled")
