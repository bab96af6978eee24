"""A broker that takes its validator from here writes no more than 4 MiB/s, so a test can outrun it on any machine."""

import threading
import time

from quorumlog import ValidationResult
from quorumlog.partitions.storage.local_disk import LocalFile

_BYTES_PER_S = 4 * 2**20
_spindle = threading.Lock()
_write = LocalFile.write_durably


def _write_slowly(file, offset, data):
    if len(data) > 4096:
        with _spindle:
            time.sleep(len(data) / _BYTES_PER_S)
    _write(file, offset, data)


LocalFile.write_durably = _write_slowly


def accept(batch):
    return ValidationResult.OK
