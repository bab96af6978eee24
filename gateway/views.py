"""Cuts a listing down to what its caller may see."""

from msgspec.structs import replace

from ..config.grants import Grant
from ..protocol.replies import Groups, Layout, Reply, Status, Topics

_WITHHELD = "a token with monitor = true sees more"


def view_for(grant: Grant, reply: Reply) -> Reply:
    match reply:
        case Topics(topics):
            return Topics([topic for topic in topics if grant.sees(topic.name)])
        case Groups(groups):
            return Groups([group for group in groups if grant.may_use(group.name)])
        case Layout():
            return replace(reply, topics=[topic for topic in reply.topics if grant.sees(topic.name)])
        case Status(status):
            partitions = [it for it in status.partitions if grant.sees(it.topic)]
            # Their words name topics and paths.
            problems = [replace(it, message=it.kind.replace("_", " "), cure=_WITHHELD) for it in status.problems]
            return Status(replace(status, partitions=partitions, problems=problems))
    return reply
