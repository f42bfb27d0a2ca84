"""Runs the workloads on kiln and on XLA, checks that they agree, and prints a Markdown table.

Each contender has a process of its own with an empty cache, and they take turns, so that a noisy
machine slows all alike. A ratio above 1 means that kiln is faster.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_kiln
from benchmarks.workloads import Program, Workload

ROUNDS = 5
SECONDS_PER_ROUND = 0.1

SETS = {
    "everyday": "workloads",
    "hard": "hard_workloads",
    "field": "field_workloads",
    "libraries": "library_workloads",
    "pallas": "pallas_workloads",
}

# XLA:CPU runs with its defaults and with 512-bit vectors. Its better run time counts.
RIVALS = {
    "kiln": [
        {"JAX_PLATFORMS": "cpu"},
        {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_cpu_prefer_vector_width=512"},
    ],
    "kiln_cuda": [{"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}],
    "one-thread": [{"JAX_PLATFORMS": "kiln", "KILN_NUM_THREADS": "1"}],
}
_NEGLIGIBLE_BYTES = 1 << 20  # Added to both sides, so that a ratio with nothing is not infinite.

_loaded: list[Callable[[], Any]] = []  # In a worker: the call that is being timed.


class Loaded(NamedTuple):
    seconds: float
    """To compile, and run once."""
    temporary_bytes: int
    outputs: list[Any]


class Row(NamedTuple):
    run_ratio: float
    compile_ratio: float
    memory_ratio: float


def start_worker(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    jax.config.update("jax_platforms", environment["JAX_PLATFORMS"])
    tiny = jax.device_put(np.zeros(8, np.float32))
    _loaded[:] = [functools.partial(jax.jit(lambda x: x + 1), tiny)]
    _loaded[0]().block_until_ready()


@functools.lru_cache(maxsize=1)
def _program(workload: Workload, growth: int) -> Program:
    """Made once: that can be slow, and JAX-MD fails if it meets two of its neighbour lists."""
    return workload.grown(growth)


def load_workload(workload: Workload, growth: int, precision: str | None) -> Loaded:
    function, host_args = _program(workload, growth)
    args = jax.block_until_ready(jax.device_put(host_args))
    with jax.default_matmul_precision(precision):
        lowered = jax.jit(function).lower(*args)
    start = time.perf_counter()
    compiled = lowered.compile()
    outputs = jax.block_until_ready(compiled(*args))
    seconds = time.perf_counter() - start
    _loaded[:] = [functools.partial(compiled, *args)]
    return Loaded(
        seconds,
        compiled.memory_analysis().temp_size_in_bytes,
        [np.array(x) for x in jax.tree.leaves(outputs)],
    )


def median_seconds(call: Callable[[], Any]) -> float:
    is_single = isinstance(jax.block_until_ready(call()), jax.Array)
    times: list[float] = []
    deadline = time.perf_counter() + SECONDS_PER_ROUND
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        # The method is much cheaper than the function, which matters for a tiny call.
        call().block_until_ready() if is_single else jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def best_of_rounds(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """They take turns, so that noise falls on all alike."""
    rounds = [[median_seconds(call) for call in calls] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _roofline_share(workload: Workload, growth: int) -> float:
    """Of the time that the kernels take, the part that their limits would take."""
    function, args = _program(workload, growth)
    kernels = jax_kiln.explain(function, *jax.device_put(args)).kernels
    limits = sum(each.seconds * (each.roofline_share or 0) for each in kernels)
    return float(limits / sum(each.seconds for each in kernels))


def _time_round() -> float:
    return median_seconds(_loaded[0])


def steady_seconds(workers: Sequence[ProcessPoolExecutor], count: int = ROUNDS) -> list[float]:
    rounds = [[worker.submit(_time_round).result() for worker in workers] for _ in range(count)]
    return [min(times) for times in zip(*rounds, strict=True)]


def agree(actual: Any, expected: Any, rtol: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if actual.dtype.kind == "V":  # One of ml_dtypes' floats.
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    slack = 0 if actual.dtype.kind in "biu" else rtol * largest
    return bool(np.allclose(actual, expected, rtol=0, atol=slack, equal_nan=True))


def _measure(
    workers: Sequence[ProcessPoolExecutor], workload: Workload, options: argparse.Namespace
) -> Row:
    growth = options.growth
    loads = checked = [
        worker.submit(load_workload, workload, growth, None).result() for worker in workers
    ]
    own, *rivals = runs = steady_seconds(workers)
    if options.platform == "kiln_cuda":  # By default products use TF32, too coarse to compare.
        checked = [
            worker.submit(load_workload, workload, growth, "highest").result() for worker in workers
        ]
    # The tolerances, and the margins around branches, hold only for the usual sizes.
    pairs = zip(checked[0].outputs, checked[1].outputs, strict=True)
    if growth == 1 and not all(agree(*pair, workload.rtol) for pair in pairs):
        raise SystemExit(f"{workload.name}: kiln and XLA disagree.")
    compiles = [max(load.seconds - run, 1e-3) for load, run in zip(loads, runs, strict=True)]
    ours, theirs = (load.temporary_bytes for load in loads[:2])
    memory_ratio = (theirs + _NEGLIGIBLE_BYTES) / (ours + _NEGLIGIBLE_BYTES)
    row = Row(min(rivals) / own, statistics.mean(compiles[1:]) / compiles[0], memory_ratio)
    print(
        f"| {workload.name} | {own * 1e3:.2f} | {row.run_ratio:.2f}x | {compiles[0] * 1e3:.0f} | "
        f"{row.compile_ratio:.2f}x | {ours / 2**20:.1f} / {theirs / 2**20:.1f} | "
        f"{workers[0].submit(_roofline_share, workload, growth).result():.0%} |",
        flush=True,
    )
    return row


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=("kiln", "kiln_cuda"), default="kiln")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["everyday"])
    parser.add_argument("--rival", choices=("xla", "one-thread"), default="xla")
    parser.add_argument("--match", default="", help="only the workloads whose names contain this")
    parser.add_argument("--growth", type=int, default=1, help="make each this many times as large")
    parser.add_argument("--chart", type=Path, help="where to draw the speed-ups")
    options = parser.parse_args()
    modules = {name: importlib.import_module(f"benchmarks.{SETS[name]}") for name in options.sets}
    options.workloads = {
        name: matching
        for name, module in modules.items()
        if (matching := [each for each in module.WORKLOADS if options.match in each.name])
    }
    if options.growth != 1 and options.sets != ["everyday"]:
        parser.error("only the everyday set can grow")
    if not options.workloads:
        parser.error(f"no workload's name contains {options.match!r}")
    return options


def _summary(rows: Iterable[Row]) -> str:
    (runs, compiles, memories), mean = zip(*rows, strict=True), statistics.geometric_mean
    ratios = mean(runs), statistics.median(runs), min(runs), mean(compiles), mean(memories)
    return " | ".join(f"{each:.2f}x" for each in ratios)


def main() -> None:
    options = _parse_arguments()
    rivals = RIVALS[options.platform if options.rival == "xla" else options.rival]
    stands_in = options.platform == "kiln" and "libraries" in options.sets
    with tempfile.TemporaryDirectory() as cache:
        spawn = multiprocessing.get_context("spawn")
        workers = [
            ProcessPoolExecutor(
                1, spawn, start_worker, (each | {"XDG_CACHE_HOME": cache, "KILN_CACHE": cache},)
            )
            for each in (
                {"JAX_PLATFORMS": "kiln_as_cpu" if stands_in else options.platform},
                *rivals,
            )
        ]
        own_call, *rival_calls = steady_seconds(workers)
        print("| Workload | Run (ms) | Speed-up | Compile (ms) | Speed-up | Temp MiB | Roofline |")
        print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
        sets = {
            name: {each.name: _measure(workers, each, options) for each in workloads}
            for name, workloads in options.workloads.items()
        }
    rows = {name: row for each in sets.values() for name, row in each.items()}
    print(f"\n| Beside jax {jax.__version__} | Run | Median | Worst | Compile | Less memory |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, each in (sets | {"all": rows} if len(sets) > 1 else sets).items():
        print(f"| {name} ({len(each)}) | {_summary(each.values())} |")
    print(f"\nA tiny call: {own_call * 1e6:.1f} µs, {min(rival_calls) / own_call:.2f}x.")
    if options.chart:
        from benchmarks import charts

        runs, compiles, _ = zip(*rows.values(), strict=True)
        ratios = {"Run": runs, "Compile": compiles}
        named = {name: dict(zip(rows, each, strict=True)) for name, each in ratios.items()}
        charts.speed_ups(named, options.rival.replace("xla", "XLA"), options.chart)


if __name__ == "__main__":
    main()
