"""A durable, partitioned event log."""
