"""A broker may find damage only where some was done. And a bug that stops just one replica still fails the run."""

from contextlib import contextmanager
from unittest.mock import patch

from quorumlog.partitions.repair.closed import ClosedRepair
from quorumlog.partitions.repair.repairer import Repairer
from quorumlog.partitions.replica import request_errors
from quorumlog.partitions.replica.supervisor import Supervisor
from quorumlog.runtime.error_boundary import ErrorBoundary
from tests.simulation.checks.violation import Violation


@contextmanager
def watching_damage(cluster):
    confirm, run = Repairer._confirm, ClosedRepair.run

    def found(host, corruption, name):
        machine = host.clock.machine
        # A sidecar is never synced, so any failure or power cut may spoil it.
        if corruption.path.suffix != ".index" and host.clock.process.alive:
            if not machine.disk.rotted and not machine.disk_has_failed:
                raise Violation("a crash damages nothing", f"broker {machine.id}: {corruption}")
            cluster.trace.count(name, machine.id)

    def confirmed(repairer, case):
        found(repairer._host, case.corruption, "damage found while running")
        confirm(repairer, case)

    def began(repair, *arguments):
        found(repair._host, repair._need.corruption, "damage found at start")
        return run(repair, *arguments)

    def fail(*arguments):
        raise arguments[-1]

    with (
        patch.object(Repairer, "_confirm", confirmed),
        patch.object(ClosedRepair, "run", began),
        patch.object(Supervisor, "_report_bug", fail),
        patch.object(request_errors, "report", lambda error: fail(None, error)),
        patch.object(ErrorBoundary, "report", fail),
    ):
        yield
