"""Three NATS servers with JetStream on files."""

import json
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

import nats.errors
from nats.js.api import StorageType

from benchmarks.processes import Children
from quorumlog.tools.local_cluster import free_ports

from .base import HOST, wait_until
from .nats_client import NatsTopic, connect
from .servers import BROKER_IDS, Servers


class NatsCluster(Servers):
    def __init__(self, children: Children, directory: Path, program: Path, *, fsync: bool) -> None:
        super().__init__(children, directory)
        self._program = program
        ports = free_ports(6)
        listen = {n: f"{HOST}:{ports.pop()}" for n in BROKER_IDS}
        routes = {n: f"{HOST}:{ports.pop()}" for n in BROKER_IDS}
        self._urls = {n: f"nats://{address}" for n, address in listen.items()}
        for n in BROKER_IDS:
            settings = {
                "server_name": f"broker-{n}",
                "listen": listen[n],
                "jetstream": {"store_dir": f"broker-{n}"} | ({"sync_interval": "always"} if fsync else {}),
                "cluster": {"name": "bench", "listen": routes[n], "routes": [f"nats://{it}" for it in routes.values()]},
            }
            (directory / f"broker-{n}.conf").write_text(json.dumps(settings, indent=2))
            self.spawn(n, [program, "--config", f"broker-{n}.conf"])

    def versions(self) -> dict[str, str]:
        server = subprocess.check_output([self._program, "--version"], text=True)
        return {"nats-server": server.split()[-1].removeprefix("v"), "nats-py": version("nats-py")}

    async def create_topic(self, name: str, *, fsync: bool) -> NatsTopic:
        async def created() -> bool:
            self.check_running()
            try:
                async with connect(self._urls[1]) as connection:
                    stream = await connection.jetstream(timeout=1).add_stream(
                        name=name, subjects=[name], num_replicas=3, storage=StorageType.FILE, allow_atomic=True
                    )
            except (OSError, nats.errors.Error):  # the servers are still starting, or electing
                return False
            followers = stream.cluster.replicas if stream.cluster else None
            return [follower.current for follower in followers or []] == [True, True]

        await wait_until(f"the stream {name}", created)
        return NatsTopic(self._urls, name)


@asynccontextmanager
async def start(directory: Path, program: Path, *, fsync: bool) -> AsyncIterator[NatsCluster]:
    with Children() as children:
        yield NatsCluster(children, directory, program, fsync=fsync)
