"""`quorumlog dev`: a cluster on this machine, for trying things out."""

import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from quorumlog.protocol.addresses import DEFAULT_ADDRESS, Address
from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.kafka_batch import INSTALL_KAFKA_EXTRA, has_kafka_extra
from quorumlog.tools.local_cluster import ProcessCluster

from .output import counted, emit_line, emit_table, tell
from .signals import interrupt_on_termination

_DEFAULT_DATA = Path("quorumlog-dev")
_DEFAULT_PORT = Address.parse(DEFAULT_ADDRESS).port
_HTTP_OFFSET = 20
_KAFKA_OFFSET = 30
_WATCH_INTERVAL_S = 0.2


def dev(
    brokers: Annotated[int, Option(min=1, max=9, metavar="N", help="How many brokers to start.")] = 3,
    data: Annotated[Path | None, Option(metavar="DIR", help=f"Keep the data here.  [default: {_DEFAULT_DATA}]")] = None,
    scratch: Annotated[bool, Option("--scratch", help="Start empty, and delete the data at exit.")] = False,
    port: Annotated[
        int, Option("--port", min=1, metavar="PORT", help="The first broker's port; the others take the next ones.")
    ] = _DEFAULT_PORT,
    http_port: Annotated[
        int | None, Option(min=1, metavar="PORT", help=f"Likewise for HTTP.  [default: --port plus {_HTTP_OFFSET}]")
    ] = None,
    kafka_port: Annotated[
        int | None, Option(min=1, metavar="PORT", help=f"Likewise for Kafka.  [default: --port plus {_KAFKA_OFFSET}]")
    ] = None,
) -> None:
    """Run a local cluster until Ctrl-C.

    Each broker is a process of its own, and topics are made on first use.
    """
    if scratch and data:
        raise BadParameter("one keeps the data and one deletes it; give only one", param_hint="--data and --scratch")
    data = None if scratch else data or _DEFAULT_DATA
    firsts = port, http_port or port + _HTTP_OFFSET, kafka_port or port + _KAFKA_OFFSET
    ports, http_ports, kafka_ports = ranges = [range(first, first + brokers) for first in firsts]
    for number, (flag, each) in enumerate(zip(("--port", "--http-port", "--kafka-port"), ranges, strict=True)):
        if each[-1] > 65535:
            raise BadParameter("ports end at 65535", param_hint=flag)
        for taken in ranges[:number]:
            if set(each) & set(taken):
                raise BadParameter(
                    f"the brokers take the ports {taken[0]} to {taken[-1]}: choose others", param_hint=flag
                )
    kafka = kafka_ports if kafka_port or has_kafka_extra() else ()
    interrupt_on_termination()
    settings = {"auto_create_topics": True}
    try:
        with ProcessCluster(
            brokers, data=data, ports=ports, settings=settings, http=http_ports, kafka=kafka
        ) as cluster:
            if data is _DEFAULT_DATA:  # it appears unasked, often in a repository
                (data / ".gitignore").write_text("*\n")
            _introduce(cluster, data, kafka=bool(kafka))
            _watch(cluster)
    except KeyboardInterrupt:
        return  # the usual way to end


def _introduce(cluster: ProcessCluster, data: Path | None, *, kafka: bool) -> None:
    fate = f"is kept in {data.absolute()}" if data else "is deleted at exit"
    emit_line(f"A cluster of {counted(len(cluster.ids), 'broker')} is ready. Its data {fate}.\n")
    emit_table(
        ["broker", "address", "http", "pid", "log"],
        [(n, cluster.address_of(n), cluster.url_of(n), cluster.pid(n), cluster.log_file(n)) for n in cluster.ids],
    )
    for_kafka = f"For Kafka's clients, {INSTALL_KAFKA_EXTRA} and start again."
    if kafka:
        for_kafka = f"Kafka's clients can use bootstrap.servers={cluster.kafka_address}"
    # A virtual environment that was never activated leaves the command off the PATH.
    command = "quorumlog" if shutil.which("quorumlog") else f"{shlex.quote(sys.executable)} -m quorumlog"
    emit_line(
        f"\nThe dashboard is at {cluster.url_of(1)}/",
        "\nIn another terminal, try:\n",
        f"  export QUORUMLOG_SERVER={cluster.address}",
        f"  echo hello | {command} append greetings",
        f"  {command} read greetings",
        f"  {command} status",
        f"  curl {cluster.url_of(1)}/v1/topics/greetings/partitions/0/records\n",
        for_kafka,
        "Ctrl-C stops the cluster.",
    )


def _watch(cluster: ProcessCluster) -> None:
    """Killing a broker to see what happens is half the point, so the others are left running."""
    running = cluster.running()
    while running:
        time.sleep(_WATCH_INTERVAL_S)
        before, running = running, cluster.running()
        for broker_id in before:
            if broker_id not in running:
                tell(f"broker {broker_id} has ended; see {cluster.log_file(broker_id)}")
    raise QuorumlogError("every broker has ended")
