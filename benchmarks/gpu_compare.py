"""Runs the GPU workloads on kiln and on XLA:GPU, checks that they agree, and prints a table.

Each contender has its own process and an empty cache. They compile at the same time, and then take
turns on the GPU. A round queues calls back to back, as a training loop does. A ratio above 1 means
that kiln is faster. Each figure is kept as it comes, and a workload that fails stops only itself.
"""

import argparse
import faulthandler
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.gpu_workloads import WORKLOADS, error

ROUNDS = 3
SECONDS_PER_ROUND = 0.05
MOST_CALLS = 500
SAMPLE = 100_000  # Elements of each output that are compared.

_loaded: list[Callable[[], Any]] = []  # In a worker: the call that is being timed.


def _start(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    jax.config.update("jax_platforms", environment["JAX_PLATFORMS"])


def _load(number: int, is_reduced: bool, patience: float) -> tuple[float, list[Any]]:
    """The seconds to compile, and a sample of each output. The process ends if that hangs."""
    faulthandler.dump_traceback_later(patience, exit=True)
    _loaded.clear()
    workload = WORKLOADS[number]
    function, host_args = workload.build(*workload.reduced if is_reduced else ())
    args = jax.block_until_ready(jax.device_put(host_args))
    lowered, start = jax.jit(function).lower(*args), time.perf_counter()
    _loaded.append(functools.partial(lowered.compile(), *args))
    seconds = time.perf_counter() - start
    outputs = (np.asarray(x).ravel() for x in jax.tree.leaves(_loaded[0]()))
    samples = [x[:: x.size // SAMPLE | 1].astype(np.complex128) for x in outputs]
    faulthandler.cancel_dump_traceback_later()
    return seconds, samples


def _time_calls(count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        result = _loaded[0]()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / count


def _time_round() -> float:
    return _time_calls(max(min(int(SECONDS_PER_ROUND / _time_calls(1)), MOST_CALLS), 1))


def _measure(workers: list[ProcessPoolExecutor], *which: Any) -> dict[str, Any]:
    loads = [worker.submit(_load, *which) for worker in workers]
    compiles, samples = zip(*(each.result() for each in loads), strict=True)
    rounds = [[worker.submit(_time_round).result() for worker in workers] for _ in range(ROUNDS)]
    runs = [min(times) for times in zip(*rounds, strict=True)]
    return {"run": runs, "compile": compiles, "error": float(np.max([*map(error, *samples)]))}


def _workers(platforms: list[str], cache: str) -> list[ProcessPoolExecutor]:
    common = {"XDG_CACHE_HOME": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    spawn, settings = (
        multiprocessing.get_context("spawn"),
        [{"JAX_PLATFORMS": x} for x in platforms],
    )
    return [ProcessPoolExecutor(1, spawn, _start, (common | each,)) for each in settings]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platforms", nargs=2, default=["kiln_cuda", "cuda"], help="kiln's first")
    parser.add_argument("--match", default="", help="only the workloads whose names contain this")
    parser.add_argument("--reduced", action="store_true", help="small sizes, to try this script")
    parser.add_argument("--seconds", type=float, default=540, help="when to give up on the rest")
    parser.add_argument("--json", type=Path, help="where to keep the figures")
    options = parser.parse_args()
    if not any(options.match in workload.name for workload in WORKLOADS):
        parser.error(f"no workload's name contains {options.match!r}")
    return options


def _keep(rows: dict[str, dict[str, Any]], path: Path | None) -> None:
    name, row = [*rows.items()][-1]
    if "run" in row:
        (own, rival), compiles = row["run"], " / ".join(f"{x:.1f}" for x in row["compile"])
        name += f" | {own * 1e3:.3f} | {rival / own:.2f}x | {compiles} | {row['error']:.0e}"
    print(f"| {name} | {row.get('failure', '')}".rstrip(), flush=True)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows, indent=1))


def main() -> None:
    options, rows = _parse_arguments(), dict[str, dict[str, Any]]()
    deadline = time.monotonic() + options.seconds
    print("| Workload | Run (ms) | Speed-up | Compile (s), kiln / XLA | Error |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as cache:
        workers = _workers(options.platforms, cache)
        for number, workload in enumerate(WORKLOADS):
            if options.match not in workload.name:
                continue
            try:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError("no time was left for it")
                row = _measure(workers, number, options.reduced, min(left, options.seconds / 4))
                row |= {} if row["error"] <= workload.rtol else {"failure": "They disagree."}
            except Exception as failure:
                row = {"failure": f"{type(failure).__name__}: {str(failure)[-200:]}"}
                for worker in workers:
                    worker.shutdown(cancel_futures=True)
                workers = _workers(options.platforms, cache)
            rows[workload.name] = row
            _keep(rows, options.json)
    if ratios := [row["run"][1] / row["run"][0] for row in rows.values() if "run" in row]:
        print(
            f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x."
        )
    if failed := [name for name, row in rows.items() if "failure" in row]:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
