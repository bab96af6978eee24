"""Backups: their files, taking one from a cluster, and restoring one into another."""
