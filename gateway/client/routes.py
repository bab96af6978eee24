"""What the client knows of each topic, and which connection a request for a partition should take."""

import math
from collections.abc import Iterable
from functools import partial
from random import Random

from ...protocol.cluster import Topic
from ...protocol.errors import Rejected
from ...protocol.ids import PartitionId
from ...protocol.partitioner import partition_for_key
from ...protocol.replies import Reply, Routes
from ...protocol.requests import Locate
from .connection import Connection
from .pool import Pool
from .scheduler import Scheduler

# A broker forwards without saying so, so only asking again shows that a leader has moved.
_REFRESH_S = 1.0
_REFRESH_LEADERLESS_S = 0.05


class Route:
    """One topic, by id. `leaders` are hints: a wrong one costs a hop or a retry."""

    def __init__(self, topic: Topic, first_turn: int) -> None:
        self.topic = topic
        self.leaders: list[int | None] = [None] * topic.partitions
        self.refreshed_at = -math.inf
        self.refreshing = False
        self.gone = False
        self.merges = True  # until a validator objects
        self._turn = first_turn

    def next_in_turn(self) -> int:
        self._turn = (self._turn + 1) % self.topic.partitions
        return self._turn

    def partition_id(self, number: int) -> PartitionId:
        return PartitionId(self.topic.id, self.checked(number))

    def checked(self, number: int, keys: Iterable[bytes] = ()) -> int:
        if number >= self.topic.partitions:
            last = self.topic.partitions - 1
            has = f"partitions 0-{last}" if last else "only partition 0"
            raise Rejected(f"there is no partition {number}: topic {self.topic.name} has {has}")
        # A key is read from its own partition, so a record that strayed would be a hole in its history.
        if self.topic.index_keys and any(partition_for_key(key, self.topic.partitions) != number for key in keys):
            raise Rejected(f"topic {self.topic.name} indexes its keys, so a key picks the partition: leave that out")
        return number


class Router:
    def __init__(self, scheduler: Scheduler, pool: Pool, random: Random) -> None:
        self.scheduler = scheduler
        self.pool = pool
        self.random = random
        self.routes: dict[str, Route] = {}

    def adopt(self, topic: Topic) -> Route:
        """Take this for the topic that bears the name now."""
        route = self.routes.get(topic.name)
        if route is None or route.topic.id != topic.id:
            route = self.routes[topic.name] = Route(topic, self.random.randrange(topic.partitions))
        route.topic = topic
        return route

    def learn(self, routes: Routes) -> Route:
        route = self.adopt(routes.topic)
        route.leaders = [old if new is None else new for old, new in zip(route.leaders, routes.leaders, strict=True)]
        route.refreshed_at = self.scheduler.now()
        self.pool.learn(routes.addresses)
        return route

    def connection_for(self, route: Route, number: int) -> Connection | None:
        leader = route.leaders[number]
        connection = self.pool.towards(leader)
        age_s = self.scheduler.now() - route.refreshed_at
        if connection and not route.refreshing and age_s >= (_REFRESH_LEADERLESS_S if leader is None else _REFRESH_S):
            route.refreshing = True
            connection.call(Locate(route.topic.name), partial(self._refreshed, route))
        return connection

    def doubt(self, route: Route, number: int, connection: Connection) -> None:
        route.leaders[number] = None
        self.pool.doubt(connection)

    def _refreshed(self, route: Route, reply: Reply) -> None:
        route.refreshing = False
        route.refreshed_at = self.scheduler.now()
        if isinstance(reply, Routes) and reply.topic.id == route.topic.id and self.routes[route.topic.name] is route:
            self.learn(reply)
