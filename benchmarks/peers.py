"""Times kiln beside the best specialised library for each task, and checks that they agree.

Each contender has a process of its own with a thread for each core, and they take turns.
"""

import argparse
import collections
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

from benchmarks.compare import ROUNDS, SECONDS_PER_ROUND, agree
from benchmarks.peer_tasks import TASKS, Call

_SPIN_SECONDS = 0.25  # The last contender's threads may keep the cores busy for this long.
_loaded: list[Call] = []  # In a worker: the call that is being timed.


def _load(name: str, contender: str) -> Any:
    task = TASKS[name]()
    if contender == "kiln":
        jax.config.update(
            "jax_enable_x64", any(x.dtype == float for x in jax.tree.leaves(task.args))
        )
        function, args = jax.jit(task.function), jax.device_put(task.args)
        _loaded[:] = [lambda: function(*args).block_until_ready()]
    else:
        _loaded[:] = [task.peers[contender]]
    return np.asarray(_loaded[0](), np.complex128)


def _time_round() -> float:
    time.sleep(_SPIN_SECONDS)
    count = int(SECONDS_PER_ROUND / timeit.timeit(_loaded[0], number=1)) + 3
    return statistics.median(timeit.repeat(_loaded[0], number=1, repeat=count))


def _seconds(name: str, workers: dict[str, ProcessPoolExecutor]) -> dict[str, float]:
    task = TASKS[name]()
    names = ["kiln", *task.peers]
    own, *others = (workers[each].submit(_load, name, each).result() for each in names)
    if not all(agree(own, other, task.rtol) for other in others):
        raise SystemExit(f"{name}: kiln and a peer disagree.")
    rounds = [[workers[each].submit(_time_round).result() for each in names] for _ in range(ROUNDS)]
    return dict(zip(names, np.min(rounds, 0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the tasks whose names contain this")
    options = parser.parse_args()
    if not (names := [name for name in TASKS if options.match in name]):
        parser.error(f"no task's name contains {options.match!r}")
    spawn, ratios = multiprocessing.get_context("spawn"), []
    workers = collections.defaultdict[str, Any](lambda: ProcessPoolExecutor(1, spawn))
    print("| Task | kiln (ms) | Best peer | Speed-up |\n| --- | ---: | --- | ---: |")
    with tempfile.TemporaryDirectory() as store:
        os.environ.update(JAX_PLATFORMS="kiln", KILN_CACHE=store)
        # Otherwise a peer's large results are fresh pages, and their faults are what is timed.
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 32))
        os.environ.pop("OPENBLAS_CORETYPE", None)  # It can keep NumPy from its best kernels.
        os.environ.pop("OPENBLAS_L2_SIZE", None)
        for name in names:
            seconds = _seconds(name, workers)
            own, best = seconds.pop("kiln"), min(seconds, key=seconds.__getitem__)
            ratios.append(seconds[best] / own)
            print(f"| {name} | {own * 1e3:.2f} | {best} | {ratios[-1]:.2f}x |", flush=True)
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f}x |")


if __name__ == "__main__":
    main()
