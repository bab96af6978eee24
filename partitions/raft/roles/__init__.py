"""One class for each role that a replica can be in."""
