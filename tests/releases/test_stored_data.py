"""What any release has stored opens whole in this version."""

import json
import shutil
from importlib.metadata import version

import pytest

from quorumlog.cli.status import faults_of
from quorumlog.tools.local_cluster import ProcessCluster
from tests.processes.support import call, check_logs, connect, values, wait_until

from .sample import FOLDER, LAST_SEQUENCE, contents_of

SAMPLES = {path.stem: path for path in FOLDER.glob("*.zip")}


@pytest.fixture(params=sorted(SAMPLES))
def sample(request, tmp_path):
    shutil.unpack_archive(SAMPLES[request.param], tmp_path)
    return tmp_path


def check_whole(client, sample):
    stored = json.loads((sample / "contents.json").read_text())
    assert contents_of(client) == stored
    for age in ("old", "new"):
        assert values(client, f"{age}-carts", key="cart-1") == [b"item %d" % n for n in range(1, 21, 3)]
        assert client.append(f"{age}-carts", b"next", key="cart-1", expected_version=7).position == 21
        relay = {"partition": 0, "source": "outbox"}
        assert client.append(f"{age}-orders", b"again", **relay, sequence=LAST_SEQUENCE).duplicate
        ack = client.append(f"{age}-orders", b"next", **relay, sequence=LAST_SEQUENCE + 1)
        assert ack.position == len(stored["records"][f"{age}-orders"][0])


def test_a_release_has_a_sample():
    this = version("quorumlog")
    assert ".dev" in this or this in SAMPLES, "save one with `python -m tests.releases.sample`"


def test_data_directories_open_whole(sample):
    with ProcessCluster(3, data=sample) as cluster, connect(cluster.address) as client:
        wait_until(lambda: not faults_of(client.status()))
        check_whole(client, sample)
        check_logs(cluster)
    assert not list(sample.rglob("*.aside")), "a replica was taken for damaged, and rebuilt from the others"


@pytest.mark.thorough
def test_backup_restores_whole(sample):
    with ProcessCluster(3) as cluster, connect(cluster.address) as client:
        call("restore", sample / "backup", server=cluster.address)
        check_whole(client, sample)
