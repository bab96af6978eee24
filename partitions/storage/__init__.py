"""A broker's files. Start at `storage.py` for the data directory, and at `journal.py` for one replica's log."""
