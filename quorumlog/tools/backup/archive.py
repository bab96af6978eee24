"""A backup's directory. Files of batches never change, and join the backup only when a new manifest lists them."""

import fcntl
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from quorumlog.partitions.storage.formats import FILE_HEADER_BYTES, FileFormat
from quorumlog.partitions.storage.local_disk import LocalDisk
from quorumlog.protocol.batch import Envelope
from quorumlog.protocol.errors import QuorumlogError
from quorumlog.protocol.ids import PartitionId

from .manifest import BadBackup, Manifest, SavedFile, SavedTopic, decode_manifest, encode_manifest, sha256

BATCHES = FileFormat(b"QLOGBACK", 1)

_MANIFEST = "manifest.json"
_UNFINISHED_MANIFEST = "manifest.unfinished"
_RECORDS = "records"
_FILE_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+-[0-9]{20}\.batches")
_LENGTH = struct.Struct("<I")

# Told how many records are done, and how many there are in all.
Progress = Callable[[int, int], None]


class Archive:
    """Reads, checks and writes the files of one backup. Get one from `reading` or `writing`, which lock it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._disk = LocalDisk()

    def manifest(self) -> Manifest:
        if (manifest := self.manifest_if_any()) is None:
            raise QuorumlogError(f"{self.root / _MANIFEST} is missing: this is not a backup, or it was never finished")
        return manifest

    def manifest_if_any(self) -> Manifest | None:
        path = self.root / _MANIFEST
        return decode_manifest(path, path.read_bytes()) if path.exists() else None

    def written_s(self) -> float | None:
        """When the last run finished, if one has."""
        path = self.root / _MANIFEST
        return path.stat().st_mtime if path.exists() else None

    def fault_of(self, partition: PartitionId, file: SavedFile) -> str | None:
        """What is wrong with a file, which is read whole."""
        try:
            self._contents(partition, file)
        except BadBackup as error:
            return error.fault
        return None

    def faults(self, topics: Sequence[SavedTopic]) -> list[str]:
        return [fault for partition, file in _files_of(topics) if (fault := self.fault_of(partition, file))]

    def check(self, topics: Sequence[SavedTopic], progress: Progress) -> None:
        """Read every byte."""
        for partition, file in _files_of(topics):
            self._check_size(partition, file)  # which finds some faults at once
        done, total = 0, sum(file.end - file.start for _, file in _files_of(topics))
        for partition, file in _files_of(topics):
            self._contents(partition, file)
            done += file.end - file.start
            progress(done, total)

    def read(self, partition: PartitionId, file: SavedFile) -> Iterator[bytes]:
        """The file's batches. It is checked whole before the first is given."""
        contents, offset = self._contents(partition, file), FILE_HEADER_BYTES
        while offset < len(contents):
            (length,) = _LENGTH.unpack_from(contents, offset)
            offset += _LENGTH.size + length
            yield contents[offset - length : offset]

    def write(self, partition: PartitionId, batches: Sequence[bytes]) -> SavedFile:
        """Write and sync a file of batches. It replaces a listed file only to repair it, with the same batches."""
        parts = [BATCHES.header]
        for batch in batches:
            parts += _LENGTH.pack(len(batch)), batch
        contents = b"".join(parts)
        start, end = Envelope.of(batches[0]).first_position, Envelope.of(batches[-1]).end_position
        file = SavedFile(start, end, len(contents), sha256(contents))
        self._write(self._path(partition, file), contents)
        return file

    def take_files_from(self, other: "Archive", topic: SavedTopic) -> None:
        """Link each of the topic's files that is missing or damaged here, and whole there."""
        for partition, file in _files_of([topic]):
            if self.fault_of(partition, file) and not other.fault_of(partition, file):
                source, path = other._path(partition, file), self._path(partition, file)
                path.unlink(missing_ok=True)
                try:
                    path.hardlink_to(source)
                except OSError:  # some file systems have no links
                    self._write(path, source.read_bytes())

    def commit(self, manifest: Manifest) -> None:
        """Make this manifest the backup, and then delete the files that it does not list.

        New files are durable before the rename, and old ones go only after it, so a crash leaves one whole backup.
        """
        self._disk.sync_directory(self.root / _RECORDS)
        self._write(self.root / _UNFINISHED_MANIFEST, encode_manifest(manifest))
        self._disk.rename(self.root / _UNFINISHED_MANIFEST, self.root / _MANIFEST)
        self._disk.sync_directory(self.root)
        in_use = {self._path(partition, file) for partition, file in _files_of(manifest.topics)}
        for path in (self.root / _RECORDS).iterdir():
            if _FILE_NAME.fullmatch(path.name) and path not in in_use:
                path.unlink()

    def _path(self, partition: PartitionId, file: SavedFile) -> Path:
        return self.root / _RECORDS / f"{partition}-{file.start:020}.batches"

    def _write(self, path: Path, contents: bytes) -> None:
        try:
            path.unlink(missing_ok=True)  # a leftover may be a hard link into someone's copy of this backup
            with closing(self._disk.open(path, create=True)) as file:
                _keep_private(path)
                file.write(0, contents)
                file.sync()
        except OSError as error:
            raise QuorumlogError(f"cannot write {path} ({error.strerror}); any earlier backup is as it was") from None

    def _check_size(self, partition: PartitionId, file: SavedFile) -> None:
        path = self._path(partition, file)
        if not path.is_file():
            raise BadBackup(path, "is missing")
        if (size_bytes := path.stat().st_size) != file.size_bytes:
            raise BadBackup(path, f"has {size_bytes:,} bytes in place of {file.size_bytes:,}")

    def _contents(self, partition: PartitionId, file: SavedFile) -> bytes:
        self._check_size(partition, file)
        path = self._path(partition, file)
        try:
            contents = path.read_bytes()
        except OSError as error:
            raise BadBackup(path, f"cannot be read ({error.strerror})") from None
        if sha256(contents) != file.sha256:
            raise BadBackup(path, "fails its checksum")
        BATCHES.check(path, contents[:FILE_HEADER_BYTES])
        return contents


@contextmanager
def reading(root: Path) -> Iterator[Archive]:
    """It writes nothing, so the directory may be read-only."""
    with _locked(root, fcntl.LOCK_SH):
        yield Archive(root)


@contextmanager
def writing(root: Path) -> Iterator[Archive]:
    if not root.exists():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        LocalDisk().sync_directory(root.absolute().parent)
    with _locked(root, fcntl.LOCK_EX):
        names = {path.name for path in root.iterdir()}
        if _MANIFEST not in names and (others := sorted(names - {_RECORDS, _UNFINISHED_MANIFEST, "lost+found"})):
            raise QuorumlogError(f"{root} holds {others[0]} and no backup: choose a new or empty directory")
        (root / _RECORDS).mkdir(exist_ok=True)
        for path in root, root / _RECORDS, *(root / _RECORDS).iterdir():
            _keep_private(path)
        LocalDisk().sync_directory(root)
        yield Archive(root)


def _keep_private(path: Path) -> None:
    """A backup holds every record, whichever tokens may read them."""
    with suppress(OSError):  # it is another user's, or its file system has no modes
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o700)


@contextmanager
def _locked(root: Path, mode: int) -> Iterator[None]:
    with ExitStack() as held:
        try:
            descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise QuorumlogError(f"{root} is in use by another backup or restore: wait for that to end") from None
        except (FileNotFoundError, NotADirectoryError):
            raise QuorumlogError(f"{root} is not a directory: name the directory of a backup") from None
        yield


def _files_of(topics: Sequence[SavedTopic]) -> Iterator[tuple[PartitionId, SavedFile]]:
    for topic in topics:
        for number, partition in enumerate(topic.partitions):
            for file in partition.files:
                yield PartitionId(topic.id, number), file
