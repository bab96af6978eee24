"""Turns the file or pipe that `quorumlog append` reads into records."""
