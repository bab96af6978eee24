"""The Raft protocol, free of I/O: messages, time and disk completions go in, and effects come out.

Start with `core.Raft`, then read `roles/follower.py`, `roles/candidate.py` and `roles/leader.py`.
"""
