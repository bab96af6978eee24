"""Stored state that has changed shape is refused by name, and never read with a part left out."""

import msgpack
import pytest

from quorumlog.broker.catalog.state import CatalogState
from quorumlog.broker.groups.state import GroupsState
from quorumlog.partitions.records.state import RecordState
from quorumlog.partitions.storage.errors import StorageError


@pytest.mark.parametrize("state", [CatalogState, GroupsState, RecordState])
def test_snapshot_with_a_new_field_or_version_is_refused(state):
    saved = state().encode()
    assert state(saved).encode() == saved
    for newer in (saved[:1] + msgpack.packb([*msgpack.unpackb(saved[1:]), "new"]), bytes([saved[0] + 1]) + saved[1:]):
        with pytest.raises(StorageError, match=r"(?i)upgrade"):
            state(newer)
