"""Raft, free of I/O."""
