"""Reading a stopped broker's data directory, with the broker's own readers and without changing a byte."""
