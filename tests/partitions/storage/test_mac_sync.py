"""How the disk syncs on macOS, with that system's calls faked."""

import errno
import fcntl
import importlib.util
import os
import sys
from contextlib import closing
from unittest.mock import Mock

import pytest


@pytest.fixture
def mac(monkeypatch):
    """A LocalDisk as it is there, its F_FULLFSYNC, and its fsync."""
    spec = importlib.util.find_spec("quorumlog.partitions.storage.local_disk")
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as importing:
        importing.setattr(sys, "platform", "darwin")
        spec.loader.exec_module(module)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", Mock())
    monkeypatch.setattr(os, "fsync", Mock())
    return module.LocalDisk(), fcntl.fcntl, os.fsync


@pytest.mark.parametrize(("refusal", "fsyncs"), [(None, 0), (errno.ENOTSUP, 2), (errno.ENOTTY, 2), (errno.EINVAL, 2)])
def test_fsync_is_used_only_where_the_full_sync_is_not_supported(mac, tmp_path, refusal, fsyncs):
    disk, full_sync, fsync = mac
    full_sync.side_effect = refusal and OSError(refusal, os.strerror(refusal))
    with closing(disk.open(tmp_path / "file", create=True)) as file:
        file.sync()
    disk.sync_directory(tmp_path)
    assert (full_sync.call_count, fsync.call_count) == (2, fsyncs)


def test_full_sync_that_fails_is_not_tried_another_way(mac, tmp_path):
    disk, full_sync, fsync = mac
    full_sync.side_effect = OSError(errno.EIO, "Input/output error")
    with closing(disk.open(tmp_path / "file", create=True)) as file, pytest.raises(OSError, match="Input/output"):
        file.sync()
    fsync.assert_not_called()
