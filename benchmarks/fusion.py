"""What the cost model's choices of fusion gain over never fusing, and over always fusing."""

import functools
import statistics

import jax

from benchmarks.compare import best_of_rounds
from benchmarks.workloads import WORKLOADS

POLICIES = ("model", "never", "always")


def main() -> None:
    jax.config.update("jax_platforms", "kiln")
    print("| Workload | Gain over never | Gain over always |\n| --- | ---: | ---: |")
    gains = []
    for workload in WORKLOADS:
        function, args = workload.build()
        variants = (jax.jit(function, compiler_options={"kiln_fusion": x}) for x in POLICIES)
        args = jax.device_put(args)
        own, never, always = best_of_rounds([functools.partial(f, *args) for f in variants])
        gains.append((never / own, always / own))
        print(f"| {workload.name} | {never / own:.2f}x | {always / own:.2f}x |", flush=True)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        print("| {} | {:.2f}x | {:.2f}x |".format(name, *map(summary, zip(*gains, strict=True))))


if __name__ == "__main__":
    main()
