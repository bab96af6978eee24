"""The `quorumlog` command, which is also `python -m quorumlog`."""

from .broker.cli.app import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
