"""Finds damage in a replica's files, and repairs it in place from the other replicas."""
