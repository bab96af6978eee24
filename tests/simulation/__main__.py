"""Runs seeds of the simulation: `python -m tests.simulation 0-4999 --jobs 2`."""

import argparse
import hashlib
import re
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from multiprocessing import Pool

from . import runner


def seed_range(text):
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", text)
    if not match or not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise argparse.ArgumentTypeError(f"expected a seed such as 7, or a range such as 0-99, and got {text!r}")
    return seeds


def main(arguments=None, suite=runner):
    """`suite` is a module with `run_seed` and `RARE_PATHS`."""
    parser = argparse.ArgumentParser(prog=f"python -m {suite.__package__}", description="Run seeds of the simulation.")
    parser.add_argument("seeds", nargs="+", type=seed_range, help="such as 7, or 0-99")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--trace", action="store_true", help="print every fault, event and log line")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    seeds = [seed for each in options.seeds for seed in each]
    counts, seeds_with, digest, passed, failed = Counter(), Counter(), hashlib.sha256(), 0, []
    with ExitStack() as stack:
        apply = stack.enter_context(Pool(options.jobs)).imap if options.jobs > 1 else map
        for result in apply(partial(suite.run_seed, verbose=options.trace), seeds):
            counts += result.counts
            seeds_with.update(list(result.counts))
            digest.update(result.digest.encode())
            if result.failure:
                failed.append(result.seed)
                print(result.report(suite.__package__), end="\n\n", flush=True)
                if not options.keep_going:
                    break
            elif (passed := passed + 1) % 100 == 0:
                print(f"{passed} of {len(seeds)} seeds have passed", file=sys.stderr)

    print(f"{'path':32}{'times':>9}{'seeds':>7}")
    for name in sorted({*suite.RARE_PATHS, *counts}):
        print(f"{name:32}{counts[name]:9}{seeds_with[name]:7}")
    print(f"trace digest {digest.hexdigest()}")
    print(f"{passed} passed, {len(failed)} failed", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
