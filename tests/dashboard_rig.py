"""The three ways to the dashboard, each with the cluster behind it."""

import contextlib
import threading

from tests.processes.support import connect, wait_until
from tests.processes.web import free_addresses, serving_http
from tests.security.keys import TOKENS

OUTAGES = {
    "broker_down",
    "no_controller",
    "no_coordinator",
    "leaderless",
    "under_replicated",
    "system_under_replicated",
}


class Site:
    """Broker 1's page. `token` is None on a cluster that has none."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.token = TOKENS["root"] if hasattr(cluster, "keys") else None
        self.url = self.url_of(1)

    def url_of(self, broker_id):
        url = self.cluster.url_of(broker_id)
        return url.replace("http:", "https:") if self.token else url

    def client(self):
        return self.cluster.client() if self.token else connect(self.cluster.address)

    def kill(self):
        """End the process that serves the page."""
        self.cluster.kill(1)

    def mend(self):
        """Start whatever a test has ended."""
        self.cluster.start(*set(self.cluster.ids) - set(self.cluster.running()))
        with self.client() as log:
            wait_until(lambda: not OUTAGES & {problem.kind for problem in log.status().problems})

    def close(self):
        pass


class GatewaySite(Site):
    """The page of `quorumlog gateway`, in front of a cluster with TLS and tokens."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._addresses = free_addresses(2)
        self._running = None
        self.url = f"https://{self._addresses[1]}"

    def kill(self):
        if self._running:
            self._running.close()
            self._running = None

    close = kill

    def mend(self):
        super().mend()
        if not self._running:
            keys, self._running = self.cluster.keys, contextlib.ExitStack()
            flags = (
                "--server",
                self.cluster.address,
                "--tls-cert",
                keys.cert,
                "--tls-key",
                keys.key,
                "--tls-ca",
                keys.ca,
            )
            process, _ = self._running.enter_context(serving_http("gateway", *self._addresses, *flags))
            drain(process)


def drain(process):
    """Or its log would fill the pipe."""
    threading.Thread(target=process.stderr.read, daemon=True).start()
