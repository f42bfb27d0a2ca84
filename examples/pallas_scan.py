"""A linear attention layer with the delta rule, as a scan and as a Pallas kernel.

    JAX_PLATFORMS=kiln python examples/pallas_scan.py

Each head has a matrix of state, which it corrects at each step so that a key recalls its value.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

HEADS, STEPS, DEPTH = 256, 256, 64


def advance(state: Array, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    state += k[:, None] * (v - k @ state)
    return state, q @ state


def with_scan(q: Array, k: Array, v: Array) -> Array:
    """All the heads take each step together, so all their state passes through memory."""

    def head(*inputs: Array) -> Array:
        return lax.scan(lambda state, x: advance(state, *x), jnp.zeros((DEPTH, DEPTH)), inputs)[1]

    return jnp.asarray(jax.vmap(head)(q, k, v))


def kernel(q: Any, k: Any, v: Any, out: Any) -> None:
    def step(t: Array, state: Array) -> Array:
        state, out[t] = advance(state, q[t], k[t], v[t])
        return state

    lax.fori_loop(0, STEPS, step, jnp.zeros((DEPTH, DEPTH)))


def with_kernel(q: Array, k: Array, v: Array) -> Any:
    """Each program takes one head through all the steps, and its state stays in the cache."""
    head = pl.BlockSpec((None, STEPS, DEPTH), lambda h: (h, 0, 0))
    return pl.pallas_call(kernel, v, grid=(HEADS,), in_specs=[head] * 3, out_specs=head)(q, k, v)


def fastest(function: Callable[..., Array], *args: Array) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        function(*args).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, HEADS, STEPS, DEPTH), np.float32)
    args = list(map(jnp.array, (q, k / np.linalg.norm(k, axis=-1, keepdims=True), v)))
    results = []
    for version in (with_scan, with_kernel):
        results.append((compiled := jax.jit(version))(*args))
        print(f"{version.__name__:12} {1e3 * fastest(compiled, *args):7.1f} ms")
    np.testing.assert_allclose(results[1], results[0], rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main()
