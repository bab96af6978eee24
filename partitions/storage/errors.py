"""What storage raises when it cannot go on. Each message is one line that names the cause and the cure."""

from quorumlog.protocol.errors import QuorumlogError


class StorageError(QuorumlogError):
    """The data directory cannot be used as it is."""


class Damaged(StorageError):
    """Something that was durable is gone or has changed. Nothing has been discarded."""

    def __str__(self) -> str:
        return f"{self.args[0]}: check the disk, then restore this copy from a backup or from the other replicas"


class LostState(Damaged):
    """A replica has lost state that others rely on. It may never vote or acknowledge as that member again."""

    def __str__(self) -> str:
        return f"{self.args[0]}: check the disk; this copy cannot be repaired, and must be made anew from the others"


class Unreadable(StorageError):
    """A read has met damage that could not be repaired. It is `final` if every replica has said that it has no copy."""

    def __init__(self, message: str, *, final: bool = False) -> None:
        super().__init__(message)
        self.final = final


def newer_format(what: object, found: int, known: int) -> StorageError:
    return StorageError(
        f"{what} has format version {found}, and this Quorumlog reads up to version {known}: upgrade Quorumlog"
    )


def disk_failure(action: str, cause: BaseException) -> StorageError:
    return StorageError(f"cannot {action} ({cause}): check the disk, its free space and its permissions")
