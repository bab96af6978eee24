"""A Raft group on a manual clock, with a scripted network and model disks. Start with `group.Group`."""

from .group import Group
from .replica import Replica, entries, entry, members

__all__ = ["Group", "Replica", "entries", "entry", "members"]
