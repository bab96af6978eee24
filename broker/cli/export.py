"""`quorumlog export`."""


def export() -> None:
    raise NotImplementedError
