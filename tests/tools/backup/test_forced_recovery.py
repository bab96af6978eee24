"""A forced recovery gives old positions to new records, and a backup that is under way must not mix the two."""

import pytest

from quorumlog import QuorumlogError
from quorumlog.protocol.ids import PartitionId
from quorumlog.protocol.replies import Done
from quorumlog.protocol.requests import MoveReplicas
from quorumlog.tools.backup.archive import writing
from quorumlog.tools.backup.remote import Remote
from quorumlog.tools.backup.take import Backup
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import call, connect, wait_until


@pytest.mark.thorough
def test_backup_is_not_finished_across_a_forced_recovery(tmp_path):
    def recover_once(*_):
        """While the topic before it is copied, b loses its only replica and is written anew."""
        if not recovered:
            recovered.append(True)
            cluster.kill(3)
            wait_until(lambda: not log.status().brokers[2].alive)
            call("cluster", "force-recover", "--yes", server=cluster.address_of(1))
            with connect(cluster.address_of(1)) as restarted:
                restarted.append_batch("b", [b"new", b"newer"])

    recovered = []
    with ProcessCluster(3) as cluster, connect(cluster.address_of(1)) as log, writing(tmp_path / "backup") as archive:
        for name, broker in ("a", 1), ("b", 3):
            topic = log.create_topic(name, replicas=1)
            Remote(log).ask(MoveReplicas(PartitionId(topic.id, 0), [broker]), Done)
            log.append(name, b"old", source="relay", sequence=7)
        with pytest.raises(QuorumlogError, match="b/0 was recovered by force during the backup"):
            Backup(Remote(log), archive, recover_once).take(prune=False)
        assert archive.manifest_if_any() is None
        [saved] = Backup(Remote(log), archive, recover_once).take(prune=False).manifest.topics[1].partitions
        assert (saved.end, saved.files[-1].end, saved.sources) == (2, 2, {})


@pytest.mark.thorough
def test_group_is_not_saved_past_records_that_took_the_place_of_lost_ones(tmp_path):
    class Recovering(Remote):
        def summaries(self, topic):
            """The groups have been read by now."""
            cluster.kill(3)
            wait_until(lambda: not log.status().brokers[2].alive)
            call("cluster", "force-recover", "--yes", server=cluster.address_of(1))
            log.append_batch("t", [b"new", b"newer"])
            return super().summaries(topic)

    with ProcessCluster(3) as cluster, connect(cluster.address_of(1)) as log, writing(tmp_path / "backup") as archive:
        Remote(log).ask(MoveReplicas(PartitionId(log.create_topic("t", replicas=1).id, 0), [3]), Done)
        log.append("t", b"lost")
        log.reset_group("g", "t", to="latest")
        [topic] = Backup(Recovering(log), archive, lambda *_: None).take(prune=False).manifest.topics
        assert (topic.partitions[0].end, topic.groups["g"][0].position) == (2, 0)
