"""The file or pipe that `append` reads: it waits out a pause, and stops between two reads when a signal asks."""

import select
import signal
from collections.abc import Callable
from io import FileIO

from quorumlog.protocol.errors import QuorumlogError

_STDIN = 0
_IDLE_S = 0.1
_IDLES_PER_PAUSE = 10


class Stopped(Exception):
    """A signal has ended the input."""


def open_input(name: str) -> FileIO:
    try:
        return FileIO(_STDIN, closefd=False) if name == "-" else FileIO(name)
    except OSError as error:
        raise QuorumlogError(f"cannot read {name}: {error.strerror}") from None


class InputStream:
    """Reads a file or pipe, and calls `on_idle` while no data comes. What `on_idle` raises, `read` raises."""

    def __init__(self, file: FileIO, on_idle: Callable[[], None]) -> None:
        self._file = file
        self._on_idle = on_idle
        self._signalled = self._stopped = False

    def stop_on_signals(self) -> None:
        """Make a signal end the input between two reads.

        KeyboardInterrupt could be raised anywhere, and lose lines that were read. Only a second Ctrl-C raises it.
        """

        def stop(number: int, _: object) -> None:
            if self._signalled and number == signal.SIGINT:  # `timeout` and a closing terminal send theirs twice
                raise KeyboardInterrupt
            self._signalled = True

        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, stop)

    def read(self, size: int, /) -> bytes | None:
        """Empty at the end, and None after a pause of a second. A signal gives one last pause, and then `Stopped`."""
        if self._stopped:
            raise Stopped
        for _ in range(_IDLES_PER_PAUSE):
            if self._signalled:
                break
            if not select.select([self._file], [], [], _IDLE_S)[0]:
                self._on_idle()
            elif data := self._file.read(size):
                return data
            elif data is not None and not self._signalled:  # the same Ctrl-C may have ended the writer in mid-line
                return b""
        self._stopped = self._signalled
        return None
