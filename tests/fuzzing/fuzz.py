"""Compiles random programs and compares them with the reference evaluator.

python -m tests.fuzzing.fuzz [--first SEED] [--seconds N] [--sharded] [--kinds KIND ...]

Some get random recipes. It also compares Pallas kernels with JAX's interpreter, one problem at two
sizes of batch, and one program at several sizes with NumPy.
"""

import argparse
import faulthandler
import itertools
import os
import sys
import time
import traceback

import jax

from jax_kiln._native import lib
from jax_kiln.hlo.formats.text import to_text
from tests.fuzzing import batches, effects, recipes, sizes
from tests.fuzzing.generator import random_program
from tests.fuzzing.shardings import MESHES, shard_randomly
from tests.helpers import ON_GPU, PLATFORM, compile_and_run, reference
from tests.oracle import assert_same, assert_within, random_arguments
from tests.pallas import random_kernels

STEPS = 12
THROUGH_JAX = {
    "kernels": random_kernels.check_seed,
    "scratch": random_kernels.check_scratch_seed,
    "batches": batches.check_seed,
    "sizes": sizes.check_seed,
}
RUNS = {"programs": compile_and_run, "recipes": recipes.compile_and_run}
KINDS = ["programs"] * 8 + ["recipes"] * 3 + [*THROUGH_JAX, "scratch", "batches"]


def program(seed, steps, sharded):
    made = random_program(seed, steps)
    if sharded:
        shard_randomly(made.module, seed, [(2,), (2, 2)] if ON_GPU else MESHES)
    return made


def check(seed, steps=STEPS, sharded=False, run=compile_and_run):
    """Both the results and the log of side effects must be the reference's."""
    module, bounds = program(seed, steps, sharded)
    args = random_arguments(module, seed)
    effects.take(seed)
    expected, expected_log = reference(module, args), effects.take(seed)
    for got, want, bound in zip(run(module, args), expected, bounds, strict=True):
        assert_within(got, want, bound)
    for entry, expected_entry in zip(effects.take(seed), expected_log, strict=True):
        assert_same(entry, expected_entry)


def failure(run, *args):
    try:
        run(*args)
    except Exception:
        return traceback.format_exc(limit=-3)
    return None


def report_on(kind, seed, sharded):
    """What went wrong, if anything. A program is cut down to its fewest steps."""
    if kind in THROUGH_JAX:
        found = failure(THROUGH_JAX[kind], seed)
        jax.clear_caches()
        return found and f"SEED {seed} of {kind} fails:\n{found}"
    run = RUNS[kind]
    if not failure(check, seed, STEPS, sharded, run):
        return None
    failures = ((n, failure(check, seed, n, sharded, run)) for n in range(1, STEPS + 1))
    steps, found = next((n, found) for n, found in failures if found)
    text = to_text(program(seed, steps, sharded).module)
    return f"SEED {seed} of {kind} fails after {steps} steps:\n{text}{found}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--sharded", action="store_true", help="spread over random meshes")
    parser.add_argument("--guarded", action="store_true", help="put a forbidden page by each array")
    parser.add_argument("--kinds", nargs="+", choices=sorted({*KINDS}), help="the default is all")
    options = parser.parse_args()
    jax.config.update("jax_platforms", PLATFORM)
    faulthandler.enable()
    kinds = options.kinds or (["programs"] if options.sharded else KINDS)
    deadline, failed = time.monotonic() + options.seconds, 0
    for seed in itertools.count(options.first):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # In case it crashes.
        lib.kiln_guard_arrays(options.guarded * (-1) ** seed)
        if report := report_on(kinds[seed % len(kinds)], seed, options.sharded):
            failed += 1
            print(report, flush=True)
        if time.monotonic() > deadline:
            break
    print(f"{seed + 1 - options.first - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    os.environ["KILN_CACHE"] = "off"
    raise SystemExit(main())
