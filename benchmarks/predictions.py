"""The cost model's times beside measured ones, on work that `kiln calibrate` does not see.

With `KILN_CALIBRATION=none` it judges the uncalibrated model, which has no table of products.
"""

import argparse
import importlib
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import jax_kiln
from benchmarks.charts import save
from benchmarks.compare import ROUNDS, SETS
from jax_kiln.runtime.tuning.calibration import Bench
from jax_kiln.runtime.tuning.performance import find_target
from jax_kiln.support.options import Options

PRODUCTS = 60


class Point(NamedTuple):
    name: str
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return abs(self.predicted / self.measured - 1)


def _products() -> Iterator[Point]:
    """Sides from 16 to 2,000, evenly in their logarithms. Every fourth has a batch."""
    rng, bench = np.random.default_rng(0), Bench()
    table = find_target("native", Options.read()).measured.gemms.get("f32")
    if table is None:
        return
    shapes = []
    for number in range(PRODUCTS):
        batch = int(rng.integers(2, 40)) if number % 4 == 0 else 1
        sides = np.geomspace(16, 2000 / batch**0.5, 1000, dtype=int)
        shapes.append((batch, *rng.choice(sides, 3).tolist()))
    measured = {each: bench.gemm_seconds("f32", *each) for each in shapes * ROUNDS}
    for sizes, seconds in measured.items():
        yield Point("{0} of {1}x{3} @ {3}x{2}".format(*sizes), table.seconds(*sizes), seconds)


def _workloads(name: str) -> Iterator[Point]:
    """`explain` runs each, since no model can know how often a `while` loop goes round."""
    workloads = importlib.import_module(f"benchmarks.{SETS[name]}").WORKLOADS
    programs = [(jax.jit(f), *jax.device_put(args)) for f, args in (x.build() for x in workloads)]
    rounds = [[jax_kiln.explain(*each) for each in programs] for _ in range(ROUNDS)]
    for workload, *reports in zip(workloads, *rounds, strict=True):
        measured = min(each.measured_seconds or 0 for each in reports)
        yield Point(workload.name, reports[0].predicted_seconds, measured)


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
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["everyday", "hard", "field"])
    options = parser.parse_args()
    jax.config.update("jax_platforms", "kiln")
    groups = {f"{name} programs": list(_workloads(name)) for name in options.sets}
    if products := list(_products()):
        groups["matrix products"] = products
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
