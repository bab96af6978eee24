"""One replicated log and its state machine. Nothing here knows a socket or another partition."""
