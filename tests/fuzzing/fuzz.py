"""Compiles random programs and compares them with the reference evaluator.

python -m tests.fuzzing.fuzz [--first SEED] [--seconds N]
"""

import argparse
import faulthandler
import itertools
import time
import traceback

from jax_kiln.hlo.formats.text import to_text
from tests.fuzzing.generator import random_module
from tests.helpers import check_against_reference, random_arguments

STEPS = 12


def check(seed, steps=STEPS):
    module = random_module(seed, steps)
    check_against_reference(module, random_arguments(module, seed))


def failure(seed, steps):
    try:
        check(seed, steps)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    faulthandler.enable()
    deadline, failed = time.monotonic() + options.seconds, 0
    for seed in itertools.count(options.first):
        if failure(seed, STEPS):
            failed += 1
            steps, report = next(
                (n, found) for n in range(1, STEPS + 1) if (found := failure(seed, n))
            )
            print(
                f"SEED {seed} fails after {steps} "
                f"steps:\n{to_text(random_module(seed, steps))}{report}",
                flush=True,
            )
        if time.monotonic() > deadline:
            break
    print(f"{seed + 1 - options.first - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
