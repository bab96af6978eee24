"""Lets a command that owns processes and files clean up however it is asked to end."""

import signal


def interrupt_on_termination() -> None:
    """Treat SIGTERM and a closed terminal like Ctrl-C, except for a hang-up that `nohup` has asked to ignore."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
