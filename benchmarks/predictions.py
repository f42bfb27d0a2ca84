"""The cost model's times beside measured ones, on work that `kiln calibrate` does not see."""

import argparse
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jax_kiln
from benchmarks.charts import save
from benchmarks.workloads import WORKLOADS, Program

PRODUCTS = 60
ROUNDS = 3


class Point(NamedTuple):
    name: str
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return abs(self.predicted / self.measured - 1)


def _products() -> Iterator[tuple[str, Program]]:
    """Sides from 16 to 2,000, evenly in their logarithms. Every fourth has a batch."""
    rng = np.random.default_rng(0)
    for number in range(PRODUCTS):
        batch = int(rng.integers(2, 40)) if number % 4 == 0 else 1
        m, n, k = np.geomspace(16, 2000 / batch**0.5, 1000)[rng.integers(0, 1000, 3)].astype(int)
        factors = [rng.random((batch, *dims), np.float32) for dims in ((m, k), (k, n))]
        yield f"{batch} x ({m} x {k}) @ ({k} x {n})", (jnp.matmul, tuple(factors))


def _point(name: str, program: Program) -> Point:
    explain = functools.partial(jax_kiln.explain, jax.jit(program[0]), *jax.device_put(program[1]))
    reports = [explain() for _ in range(ROUNDS)]
    if not reports[0].is_calibrated:
        raise SystemExit("Run `kiln calibrate` first.")
    # No model can know how often a loop of unknown length goes round, so it is told.
    predicted = sum(each.predicted_seconds for each in reports[0].kernels)
    return Point(name, predicted, min(each.measured_seconds for each in reports))


def _plot(groups: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(5, 4.6))
    axes = figure.subplots()
    for label, points in groups.items():
        axes.loglog([x.measured for x in points], [x.predicted for x in points], ".", label=label)
    ends = np.array(axes.get_xlim())
    axes.fill_between(ends, ends * 0.75, ends * 1.25, color="#8883", lw=0, label="within 25%")
    axes.set(xlabel="measured (s)", ylabel="predicted (s)", xlim=ends, ylim=ends)
    axes.legend()
    save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="where to draw the points")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "kiln")
    groups = {
        "matrix products": [_point(*each) for each in _products()],
        "workloads": [_point(each.name, each.build()) for each in WORKLOADS],
    }
    print("| Programs | Median error | The worst, as predicted / measured |\n| --- | ---: | --- |")
    for label, points in groups.items():
        worst = sorted(points, key=lambda x: -abs(np.log(x.predicted / x.measured)))[:4]
        listed = "; ".join(f"{x.name}: {x.predicted / x.measured:.2f}" for x in worst)
        median = statistics.median(x.error for x in points)
        print(f"| {len(points)} {label} | {median:.0%} | {listed} |")
    if options.plot:
        _plot(groups, options.plot)


if __name__ == "__main__":
    main()
