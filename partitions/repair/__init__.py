"""Finds damage in a replica's files, and mends it in place from the other replicas."""
