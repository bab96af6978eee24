"""The `quorumlog` command, which is also `python -m quorumlog`."""

from quorumlog.cli.app import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
