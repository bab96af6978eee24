"""Reads: where they start, fetching ahead, and decoding."""
