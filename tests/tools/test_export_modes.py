"""An export holds records that tokens guard in the cluster, so other users of the machine may not read it."""

import os
import stat

import pytest

from .test_export_table import export, record


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_new_export_is_for_its_owner_alone(tmp_path):
    export(path := tmp_path / "out.db", record(0))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_export_that_its_owner_has_shared_stays_shared(tmp_path):
    export(path := tmp_path / "out.db", record(0))
    path.chmod(0o640)
    export(path, record(1))
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
