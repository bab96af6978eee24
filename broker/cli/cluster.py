"""`quorumlog cluster`: moving leaders."""

from typing import Annotated

import typer
from typer import Argument, Option

from ... import Client
from ...protocol.addresses import DEFAULT_ADDRESS
from .options import DEFAULT_TIMEOUT_S, Server, Timeout, TopicName, check_number
from .output import tell

app = typer.Typer(help="Move leaders.", no_args_is_help=True)


@app.command()
def transfer(
    topic: TopicName,
    partition: Annotated[
        int, Argument(min=0, callback=check_number, metavar="PARTITION", help="The partition's number.")
    ],
    to: Annotated[int, Option(min=1, callback=check_number, metavar="ID", help="A broker that holds a replica of it.")],
    server: Server = DEFAULT_ADDRESS,
    timeout_s: Timeout = DEFAULT_TIMEOUT_S,
) -> None:
    """Hand a partition's leadership to a broker.

    That broker is the partition's preferred leader from then on.
    """
    with Client(server, timeout=timeout_s) as client:
        client.transfer_leader(topic, partition, to=to)
    tell(f"broker {to} leads {topic}/{partition}")
