"""Runs the workloads on kiln and on XLA, checks that they agree, and prints a Markdown table.

Each contender has a process of its own with an empty cache, and they take turns, so that a noisy
machine slows all alike. A ratio above 1 means that kiln is faster.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.workloads import WORKLOADS

ROUNDS = 5
SECONDS_PER_ROUND = 0.1

# XLA:CPU runs with its defaults and with 512-bit vectors. Its better run time counts.
RIVALS = {
    "kiln": [
        {"JAX_PLATFORMS": "cpu"},
        {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_cpu_prefer_vector_width=512"},
    ],
    "kiln_cuda": [{"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}],
}

_loaded: list[Callable[[], Any]] = []  # In a worker: the call that is being timed.


class Loaded(NamedTuple):
    seconds: float
    """To compile, and run once."""
    temporary_bytes: int
    outputs: list[Any]


def _start(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    jax.config.update("jax_platforms", environment["JAX_PLATFORMS"])
    _loaded[:] = [
        functools.partial(jax.jit(lambda x: x + 1), jax.device_put(np.zeros(8, np.float32)))
    ]
    _loaded[0]().block_until_ready()


def _load(number: int, precision: str | None) -> Loaded:
    function, host_args = WORKLOADS[number].build()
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


def _time_round() -> float:
    return median_seconds(_loaded[0])


def _steady_seconds(workers: Sequence[ProcessPoolExecutor]) -> list[float]:
    rounds = [[worker.submit(_time_round).result() for worker in workers] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def agree(actual: Any, expected: Any, rtol: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    slack = (
        0
        if actual.dtype.kind in "biu"
        else rtol * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    )
    return bool(np.allclose(actual, expected, rtol=0, atol=slack, equal_nan=True))


def _measure(
    workers: Sequence[ProcessPoolExecutor], number: int, is_gpu: bool
) -> tuple[float, float]:
    workload = WORKLOADS[number]
    loads = checked = [worker.submit(_load, number, None).result() for worker in workers]
    own, *rivals = runs = _steady_seconds(workers)
    if is_gpu:  # By default products use TF32, which is too coarse to compare.
        checked = [worker.submit(_load, number, "highest").result() for worker in workers]
    if not all(
        map(functools.partial(agree, rtol=workload.rtol), checked[0].outputs, checked[1].outputs)
    ):
        raise SystemExit(f"{workload.name}: kiln and XLA disagree.")
    compiles = [max(load.seconds - run, 1e-3) for load, run in zip(loads, runs, strict=True)]
    run_ratio, compile_ratio = min(rivals) / own, statistics.mean(compiles[1:]) / compiles[0]
    memory = " / ".join(f"{load.temporary_bytes / 2**20:.1f}" for load in loads[:2])
    print(
        f"| {workload.name} | {own * 1e3:.3f} | {run_ratio:.2f}x | {compiles[0] * 1e3:.0f} | "
        f"{compile_ratio:.2f}x | {memory} |",
        flush=True,
    )
    return run_ratio, compile_ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=RIVALS, default="kiln")
    parser.add_argument("--match", default="", help="only the workloads whose names contain this")
    options = parser.parse_args()
    numbers = [n for n, workload in enumerate(WORKLOADS) if options.match in workload.name]
    if not numbers:
        parser.error(f"no workload's name contains {options.match!r}")
    with tempfile.TemporaryDirectory() as cache:
        contenders = [{"JAX_PLATFORMS": options.platform}, *RIVALS[options.platform]]
        spawn = multiprocessing.get_context("spawn")
        workers = [
            ProcessPoolExecutor(1, spawn, _start, (each | {"XDG_CACHE_HOME": cache},))
            for each in contenders
        ]
        own_call, *rival_calls = _steady_seconds(workers)
        print(
            "| Workload | Run (ms) | Speed-up | Compile (ms) | Speed-up | Temporary MiB, "
            "kiln / XLA |"
        )
        print("| --- | ---: | ---: | ---: | ---: | ---: |")
        runs, compiles = zip(
            *(_measure(workers, n, options.platform == "kiln_cuda") for n in numbers), strict=True
        )
    print(
        f"\njax {jax.__version__}. Run: geometric mean {statistics.geometric_mean(runs):.2f}x, "
        f"median {statistics.median(runs):.2f}x, worst {min(runs):.2f}x. "
        f"Compile: geometric mean {statistics.geometric_mean(compiles):.2f}x. "
        f"A tiny call: {own_call * 1e6:.1f} µs, {min(rival_calls) / own_call:.2f}x."
    )


if __name__ == "__main__":
    main()
