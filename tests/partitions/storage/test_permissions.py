"""A data directory is for its owner alone."""

import errno
import logging
import os
import stat
from contextlib import closing
from pathlib import Path

import pytest

from quorumlog.partitions.storage.local_disk import LocalDisk, lock_directory
from quorumlog.partitions.storage.metastore import Identity
from quorumlog.partitions.storage.sqlite_metastore import SqliteMetastore


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(root):
    return {str(it.relative_to(root)): stat.S_IMODE(it.stat().st_mode) for it in (root, *root.rglob("*"))}


def old_directory(root):
    (root / "replicas" / "one.aside").mkdir(parents=True)
    for name in ("lock", "marks", "metastore.db", "metastore.db-wal", "replicas/one.aside/keys.db"):
        (root / name).touch()
    return root


def refuse_chmod(monkeypatch, *paths):
    chmod = Path.chmod

    def refusing(path, mode):
        if path in paths:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        chmod(path, mode)

    monkeypatch.setattr(Path, "chmod", refusing)


def test_all_that_a_broker_makes_is_private_whatever_the_umask(tmp_path):
    root, disk = tmp_path / "data", LocalDisk()
    with lock_directory(root), closing(SqliteMetastore(root / "metastore.db")) as metastore:
        metastore.save(Identity(1, "disk"), [])
        disk.make_directory(root / "replicas")
        disk.open(root / "marks", create=True).close()
        files = "lock marks metastore.db metastore.db-wal metastore.db-shm"
        assert modes(root) == {".": 0o700, "replicas": 0o700} | dict.fromkeys(files.split(), 0o600)


def test_existing_directory_is_tightened_at_start(tmp_path):
    with lock_directory(old_directory(tmp_path / "data")):
        assert set(modes(tmp_path / "data").values()) == {0o700, 0o600}


def test_what_is_not_the_brokers_is_left_as_it_is(tmp_path):
    root = old_directory(tmp_path / "data")
    root.chmod(0o1777)
    (root / "notes").touch()
    (root / "replicas" / "link").symlink_to(root / "notes")
    with lock_directory(root):
        found = modes(root)
    assert (found["."], found["notes"], found["replicas"]) == (0o1777, 0o666, 0o700)


def test_volume_that_another_user_owns_is_used_with_private_files_in_it(tmp_path, monkeypatch, caplog):
    root = old_directory(tmp_path / "data")
    refuse_chmod(monkeypatch, root)
    with lock_directory(root):
        assert [name for name, mode in modes(root).items() if mode & 0o077] == ["."]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_file_that_cannot_be_made_private_is_named(tmp_path, monkeypatch, caplog):
    root = old_directory(tmp_path / "data")
    refuse_chmod(monkeypatch, root / "marks")
    with lock_directory(root):
        assert f"other users have access to {root / 'marks'}" in caplog.text
