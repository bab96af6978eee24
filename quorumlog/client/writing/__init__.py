"""Appends and producers: batching, numbering and retrying, so that each record is written once."""
