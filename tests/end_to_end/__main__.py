"""Runs seeds of the end-to-end test: `python -m tests.end_to_end 0-499 --jobs 2`."""

import sys

from tests.simulation.__main__ import main

from . import runner

if __name__ == "__main__":
    sys.exit(main(suite=runner))
