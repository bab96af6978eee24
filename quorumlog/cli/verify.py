"""`quorumlog cluster verify`: are the replicas the same?"""

import anyio

from quorumlog.protocol.errors import QuorumlogError
from quorumlog.tools.verify import Findings, compare_cluster

from .output import emit_line
from .target import Target, client_command


@client_command
def verify(target: Target) -> None:
    """Compare the contents of every partition's replicas.

    It reads every copy from its disk, and checks each index of keys against its log, which repairs any damage on the
    way. Appends may go on meanwhile.

    It exits 1 if replicas differ, or if one could not be compared.
    """
    findings = anyio.run(_compare, target)
    for line in (*findings.notes, *findings.differences, *findings.uncompared):
        emit_line(line)
    if findings.differences:
        raise QuorumlogError(
            "replicas differ: keep a copy of their data directories, and replace the broker that is wrong"
        )
    if findings.uncompared:
        raise QuorumlogError("no difference was found, but not every replica was compared: see `quorumlog status`")
    emit_line(
        f"replicas agree: {findings.entries:,} entries in {findings.partitions:,} partitions, with the system's own"
    )


async def _compare(target: Target) -> Findings:
    async with target.async_client() as client:
        return await compare_cluster(client)
