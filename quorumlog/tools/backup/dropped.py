"""Keeps a topic's last backup for a while when the cluster has dropped so much of it that it may be a mistake.

A backup follows retention, so `7m` typed for `7d` would empty the topic and then its backup. Each copy that is kept is
a backup of that one topic, in a directory under `dropped`. Its files are hard links to the old ones.
"""

import re
import shutil
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from quorumlog.partitions.storage.local_disk import LocalDisk

from .archive import Archive, writing
from .manifest import Manifest, SavedTopic, sha256

KEEP_DAYS = 14

_DROPPED = "dropped"
_NAME = re.compile(r".+-[0-9a-f]{8}")


def kept_copies(archive: Archive) -> list[tuple[Archive, SavedTopic]]:
    copies = map(Archive, _directories(archive))
    return [(copy, manifest.topics[0]) for copy in copies if (manifest := copy.manifest_if_any())]


def keep_dropped(archive: Archive, last: Manifest, topics: list[SavedTopic]) -> None:
    """Keep a copy of each topic that has lost suspiciously much. Call it before `topics` replace those in `last`."""
    now = {topic.id: topic for topic in topics}
    kept = [topic for _, topic in kept_copies(archive)]
    for old in last.topics:
        if old.id in now and _is_suspect(old, now[old.id], kept):
            name = f"{old.name[:100]}-{sha256(msgspec.json.encode(old))[:8]}"
            (archive.root / _DROPPED).mkdir(mode=0o700, exist_ok=True)
            LocalDisk().sync_directory(archive.root)
            with writing(archive.root / _DROPPED / name) as copy:
                copy.take_files_from(archive, old)
                copy.commit(replace(last, topics=[old]))


def delete_copies(archive: Archive, *, prune: bool) -> None:
    """Those that are old or were never finished, or with `prune`, all."""
    for directory in _directories(archive):
        with writing(directory) as copy:  # which a restore from it keeps out
            written_s = copy.written_s()
            if prune or written_s is None or time.time() - written_s > KEEP_DAYS * 24 * 3600:
                shutil.rmtree(directory)


def faults_of_copies(archive: Archive) -> list[str]:
    """A file that a copy shares with the backup has been fetched again if it was damaged, and is linked afresh."""
    faults = []
    for copy, topic in kept_copies(archive):
        if copy.faults([topic]):
            copy.take_files_from(archive, topic)
            faults += copy.faults([topic])
    return faults


def _is_suspect(old: SavedTopic, new: SavedTopic, kept: list[SavedTopic]) -> bool:
    pairs = zip(old.partitions, new.partitions, strict=False)  # it may have more by now
    dropped = sum(min(after.start, before.end) - before.start for before, after in pairs)
    if not dropped:
        return False
    if old.settings != new.settings:
        return True
    # A short retention drops most of a topic before every run, and must not fill the disk with copies.
    return 2 * dropped > old.records and not any(it.id == old.id and 2 * it.records >= old.records for it in kept)


def _directories(archive: Archive) -> list[Path]:
    return sorted(path for path in (archive.root / _DROPPED).glob("*") if _NAME.fullmatch(path.name) and path.is_dir())
