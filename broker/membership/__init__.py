"""Founding a cluster, joining one, and remembering its brokers."""
