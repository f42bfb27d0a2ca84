"""What users wait for besides steady calls: starting, eager code, large compiles, and caches."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

from benchmarks.workloads import WORKLOADS

PLATFORMS = ("kiln", "cpu")
ROUNDS = 5


def _seconds(call: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call(*args))
    return time.perf_counter() - start


def _first_result(platform: str, number: int) -> float:
    code = "import jax.numpy as jnp; jnp.tanh(jnp.ones(8)).block_until_ready()"
    environment = os.environ | {"JAX_PLATFORMS": platform}
    return _seconds(lambda: subprocess.check_call([sys.executable, "-c", code], env=environment))


def _eager(platform: str, number: int) -> float:
    """The shape is new in each round, so that every op is a first compile."""

    def script(x: jax.Array) -> Any:
        centred = (x - x.mean(0)) / x.std(0)
        scores = jax.nn.softmax(centred @ centred.T, axis=1)
        best = jnp.argsort(scores.max(1))[:5]
        return jnp.concatenate([jnp.cumsum(x[best], 1), jnp.where(x > 0, jnp.log1p(x), 0)]).sum()

    array = np.random.default_rng(0).random((100 + number, 40 + number), np.float32)
    with jax.default_device(jax.devices(platform)[0]):
        return _seconds(script, jnp.asarray(array))


def _compiling(layers: int) -> Callable[[str, int], float]:
    def network(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
        for each in weights:
            x = jnp.tanh(jax.nn.standardize(x) @ each)
        return x

    def measure(platform: str, number: int) -> float:
        """No two layers have the same shape, so no kernel is reused."""
        shapes = [(9 + number, 32), *((32 + n, 33 + n) for n in range(layers))]
        x, *weights = (np.zeros(shape, np.float32) for shape in shapes)
        args = jax.device_put((x, weights), jax.devices(platform)[0])
        return _seconds(jax.jit(network).lower(*args).compile)

    return measure


def _cache_gains() -> list[float]:
    """For each workload, how much faster loading a stored executable is than compiling."""
    gains = []
    for workload in WORKLOADS:
        function, args = workload.build()
        lowered = jax.jit(function).lower(*args)
        start = time.perf_counter()
        compiled = lowered.compile()
        seconds, stored = time.perf_counter() - start, serialize_executable.serialize(compiled)
        gains.append(seconds / _seconds(serialize_executable.deserialize_and_load, *stored))
    return gains


def main() -> None:
    jax.config.update("jax_platforms", ",".join(PLATFORMS))
    cases = {
        "From process start to a first result": _first_result,
        "A script of eager ops, all new": _eager,
        "Compiling 4 layers": _compiling(4),
        "Compiling 40 layers": _compiling(40),
    }
    print("| Wait | kiln (ms) | XLA:CPU (ms) | Speed-up |\n| --- | ---: | ---: | ---: |")
    for name, measure in cases.items():
        rounds = [[measure(platform, n) for platform in PLATFORMS] for n in range(ROUNDS)]
        own, xla = np.median(rounds, 0) * 1e3
        print(f"| {name} | {own:.0f} | {xla:.0f} | {xla / own:.2f}x |", flush=True)
    gains = _cache_gains()
    print(
        f"\nLoading a stored workload is {statistics.geometric_mean(gains):.0f}x as fast as "
        f"compiling it in the geometric mean, and {min(gains):.0f}x at worst."
    )


if __name__ == "__main__":
    main()
