"""A cluster as backup and restore need it: whole batches, by topic id, under the client's retries and timeout."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from quorumlog.client.blocking_client import Client
from quorumlog.client.internal import send_requests
from quorumlog.protocol.cluster import Topic
from quorumlog.protocol.errors import TopicNotFound
from quorumlog.protocol.groups import GroupView
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.replies import Groups, Summary
from quorumlog.protocol.requests import DescribeGroup, ListGroups, Request, Summarize

R = TypeVar("R")

_AT_ONCE = 64  # requests that share one timeout


class Remote:
    """Sends the protocol's own requests through a blocking client."""

    def __init__(self, client: Client) -> None:
        self.client = client

    def ask(self, request: Request, expected: type[R]) -> R:
        return self.ask_each([request], expected)[0]

    def ask_each(self, requests: Sequence[Request], expected: type[R]) -> list[R]:
        chunks = (requests[first : first + _AT_ONCE] for first in range(0, len(requests), _AT_ONCE))
        return [reply for chunk in chunks for reply in send_requests(self.client, chunk, expected)]

    def check_right(self, request: Request) -> None:
        """Fail at the outset if the token lacks the right to this request. It names no topic, so it has no effect."""
        with suppress(TopicNotFound):
            self.ask(request, object)

    def summaries(self, topic: Topic) -> list[Summary]:
        return self.ask_each([Summarize(PartitionId(topic.id, n)) for n in range(topic.partitions)], Summary)

    def groups(self) -> list[GroupView]:
        requests = [DescribeGroup(group.name) for group in self.ask(ListGroups(), Groups).groups]
        return [group for reply in self.ask_each(requests, Groups) for group in reply.groups]
