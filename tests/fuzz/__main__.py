"""Fuzz one parser with atheris. A crash, a hang or a large allocation fails: `python -m tests.fuzz frames`."""

import argparse
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["quorumlog"]):
    import quorumlog.protocol.kafka_records  # noqa: F401  (or it would be imported on first use, and not instrumented)

    from .targets import TARGETS, attempt

_MAX_INPUT_BYTES = 8192
_HANG_S = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--replay", type=Path, metavar="FILE", help="parse one input that an earlier run saved")
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    target = TARGETS[arguments.target]
    tracemalloc.start()
    if arguments.replay:
        print("accepted" if attempt(target, arguments.replay.read_bytes()) else "refused")
        return
    corpus = Path("build/fuzz") / arguments.target
    corpus.mkdir(parents=True, exist_ok=True)
    seeds = list(target.seeds())
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={arguments.seconds}", f"-max_len={_MAX_INPUT_BYTES}", f"-timeout={_HANG_S}"]
    flags += ["-len_control=0", f"-artifact_prefix={corpus}-", "-print_final_stats=1"]
    mutate = partial(_mutate, seeds, target.WORDS)
    atheris.Setup([sys.argv[0], str(corpus), *flags], partial(attempt, target), custom_mutator=mutate)
    atheris.Fuzz()


def _mutate(seeds, words, data, max_bytes, chance):
    """libFuzzer drops seeds that cover no new Python, though each takes its own path through a decoder in C."""
    random = Random(chance)
    if random.random() < 0.2:
        data = random.choice(seeds)
    if random.random() < 0.2:
        at = random.randint(0, len(data))
        rest = random.choice(words) + data[at + random.randint(0, 4) :]
        # What comes before it may have to change too, such as the length of the array that is to hold it.
        start = atheris.Mutate(data[:at], at) if at and random.random() < 0.5 else data[:at]
        return (start + rest)[:max_bytes]
    return atheris.Mutate(data, max_bytes)


main()
