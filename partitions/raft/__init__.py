"""The Raft protocol, free of I/O: messages, time and disk completions go in, and effects come out.

Start with `roles/follower.py`, then read `roles/candidate.py`, `roles/leader.py` and `core.py`. docs/raft.md maps
Figure 2 of the paper to this code, and has a glossary.

Comments cite two sources. "Paper" is Ongaro and Ousterhout, In Search of an Understandable Consensus Algorithm
(Extended Version). "Thesis" is Ongaro, Consensus: Bridging Theory and Practice.
"""
