"""`quorumlog dev`: a cluster on this machine, for trying things out."""

import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from ...protocol.addresses import DEFAULT_ADDRESS, Address
from ...protocol.errors import QuorumlogError
from ..local_cluster import LocalCluster
from .output import counted, emit_line, emit_table, tell
from .signals import interrupt_on_termination

_DEFAULT_PORT = Address.parse(DEFAULT_ADDRESS).port
_HTTP_OFFSET = 20
_WATCH_INTERVAL_S = 0.2


def dev(
    brokers: Annotated[int, Option(min=1, max=9, metavar="N", help="How many brokers to start.")] = 3,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the data here. Without this it is deleted at exit.")
    ] = None,
    port: Annotated[
        int, Option("--port", min=1, metavar="PORT", help="The first broker's port; the others take the next ones.")
    ] = _DEFAULT_PORT,
    http_port: Annotated[
        int | None, Option(min=1, metavar="PORT", help=f"Likewise for HTTP.  [default: --port plus {_HTTP_OFFSET}]")
    ] = None,
) -> None:
    """Run a local cluster until Ctrl-C.

    Each broker is a process of its own, and topics are made on first use.
    """
    ports, http_ports = (range(first, first + brokers) for first in (port, http_port or port + _HTTP_OFFSET))
    for flag, each in (("--port", ports), ("--http-port", http_ports)):
        if each[-1] > 65535:
            raise BadParameter("ports end at 65535", param_hint=flag)
    if set(ports) & set(http_ports):
        raise BadParameter(f"the brokers take the ports {port} to {ports[-1]}: choose others", param_hint="--http-port")
    interrupt_on_termination()
    settings = {"auto_create_topics": True}
    try:
        with LocalCluster(brokers, data=data, ports=ports, settings=settings, http=http_ports) as cluster:
            _introduce(cluster, kept=data is not None)
            _watch(cluster)
    except KeyboardInterrupt:
        return  # the usual way to end


def _introduce(cluster: LocalCluster, *, kept: bool) -> None:
    fate = "is kept" if kept else "is deleted at exit; pass --data DIR to keep it"
    emit_line(f"A cluster of {counted(len(cluster.ids), 'broker')} is ready. Its data {fate}.\n")
    emit_table(
        ["broker", "address", "http", "pid", "log"],
        [(n, cluster.address_of(n), cluster.url_of(n), cluster.pid(n), cluster.log_file(n)) for n in cluster.ids],
    )
    # A virtual environment that was never activated leaves the command off the PATH.
    command = "quorumlog" if shutil.which("quorumlog") else f"{shlex.quote(sys.executable)} -m quorumlog"
    emit_line(
        f"\nThe dashboard is at {cluster.url_of(1)}/\n"
        "\nIn another terminal, try:\n\n"
        f"  export QUORUMLOG_SERVER={cluster.address}\n"
        f"  echo hello | {command} append greetings\n"
        f"  {command} read greetings\n"
        f"  {command} status\n"
        f"  curl {cluster.url_of(1)}/v1/topics/greetings/partitions/0/records\n\n"
        "Ctrl-C stops the cluster."
    )


def _watch(cluster: LocalCluster) -> None:
    """Killing a broker to see what happens is half the point, so the others are left running."""
    running = cluster.running()
    while running:
        time.sleep(_WATCH_INTERVAL_S)
        before, running = running, cluster.running()
        for broker_id in before:
            if broker_id not in running:
                tell(f"broker {broker_id} has ended; see {cluster.log_file(broker_id)}")
    raise QuorumlogError("every broker has ended")
