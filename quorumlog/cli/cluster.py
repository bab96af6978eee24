"""`quorumlog cluster`: moving leaders and replicas, and changing the brokers."""

from typing import Annotated

import typer
from typer import Argument, Option

from .membership import cancel, force_recover, moves, rebalance, remove
from .options import TopicName, check_number
from .output import tell
from .target import Target, client_command
from .verify import verify

app = typer.Typer(help="Move leaders and replicas, and remove brokers.", no_args_is_help=True)


@app.command()
@client_command
def transfer(
    target: Target,
    topic: TopicName,
    partition: Annotated[
        int, Argument(min=0, callback=check_number, metavar="PARTITION", help="The partition's number.")
    ],
    to: Annotated[int, Option(min=1, callback=check_number, metavar="ID", help="A broker that holds a replica of it.")],
) -> None:
    """Hand a partition's leadership to a broker.

    That broker is the partition's preferred leader until the next `rebalance`.
    """
    with target.client() as client:
        client.transfer_leader(topic, partition, to=to)
    tell(f"broker {to} leads {topic}/{partition}")


for command in (verify, rebalance, remove, moves, cancel, force_recover):
    app.command()(command)
