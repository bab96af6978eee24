"""`quorumlog gateway`."""


def gateway() -> None:
    raise NotImplementedError
