"""Which of Kafka's requests are served, in which versions, and by what."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct

from . import commits, configs, groups, metadata, offsets, topics
from .errors import KafkaError
from .fetch import FetchHandler
from .membership import Membership
from .produce import ProduceHandler
from .sasl import Sasl
from .session import KafkaSession
from .wire import Message, Response, api_key_of

Handler = Callable[[Message, int], Awaitable[Response]]


class Api(Struct, frozen=True):
    """One of Kafka's requests, and the range of its versions that is announced."""

    name: str
    first_version: int
    last_version: int


PRODUCE, API_VERSIONS = Api("Produce", 0, 8), Api("ApiVersions", 0, 4)
BEFORE_ADMISSION = API_VERSIONS, Api("SaslHandshake", 0, 1), Api("SaslAuthenticate", 0, 1)

# Each range stops before the version that introduced tagged fields. ApiVersions goes further, as its body is not read.
APIS = {
    api_key_of(api.name): api
    for api in (
        PRODUCE,
        Api("Fetch", 4, 11),
        Api("ListOffsets", 1, 5),
        Api("Metadata", 0, 8),
        Api("OffsetCommit", 2, 7),
        Api("OffsetFetch", 1, 5),
        Api("FindCoordinator", 0, 2),
        Api("JoinGroup", 0, 5),
        Api("Heartbeat", 0, 3),
        Api("LeaveGroup", 0, 2),
        Api("SyncGroup", 0, 3),
        Api("DescribeGroups", 0, 4),
        Api("ListGroups", 0, 2),
        Api("CreateTopics", 2, 4),
        Api("DeleteTopics", 1, 3),
        Api("InitProducerId", 0, 1),
        Api("DescribeConfigs", 1, 2),
        Api("AlterConfigs", 0, 1),
        Api("CreatePartitions", 0, 1),
        Api("DeleteGroups", 0, 1),
        Api("IncrementalAlterConfigs", 0, 0),
        *BEFORE_ADMISSION,
    )
}


def handlers(session: KafkaSession, producer: ProduceHandler, fetcher: FetchHandler) -> dict[str, Handler]:
    """One connection's handlers. Produce is not among them, because it alone starts before earlier requests end."""
    membership, sasl = Membership(session), Sasl(session)
    return {
        "ApiVersions": _api_versions,
        "SaslHandshake": sasl.handshake,
        "SaslAuthenticate": sasl.authenticate,
        "Metadata": partial(metadata.metadata, session),
        "FindCoordinator": partial(metadata.find_coordinator, session),
        "InitProducerId": producer.init_producer_id,
        "Fetch": fetcher.fetch,
        "ListOffsets": partial(offsets.list_offsets, session),
        "JoinGroup": membership.join,
        "SyncGroup": membership.sync,
        "Heartbeat": membership.heartbeat,
        "LeaveGroup": membership.leave,
        "OffsetCommit": partial(commits.offset_commit, session),
        "OffsetFetch": partial(commits.offset_fetch, session),
        "ListGroups": partial(groups.list_groups, session),
        "DescribeGroups": partial(groups.describe_groups, session),
        "DeleteGroups": partial(groups.delete_groups, session),
        "CreateTopics": partial(topics.create_topics, session),
        "CreatePartitions": partial(topics.create_partitions, session),
        "DeleteTopics": partial(topics.delete_topics, session),
        "DescribeConfigs": partial(configs.describe_configs, session),
        "AlterConfigs": partial(configs.alter_configs, session, incremental=False),
        "IncrementalAlterConfigs": partial(configs.alter_configs, session, incremental=True),
    }


async def _api_versions(request: Message, version: int) -> Response:
    served = [
        {"api_key": key, "min_version": api.first_version, "max_version": api.last_version}
        for key, api in sorted(APIS.items())
    ]
    code = KafkaError.NONE if 0 <= version <= API_VERSIONS.last_version else KafkaError.UNSUPPORTED_VERSION
    return {"error_code": code, "api_keys": served}
