"""kiln's GPU kernels beside the machine's limits, as XLA:GPU reaches them: a copy, and cuBLAS.

Each call is long enough that dispatch does not count. Prints a Markdown table.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.compare import median_seconds

SIDE = 16384


def _layer_norm(x: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


# name: (function of one SIDE x SIDE array, how many times that array's size it must move)
MEMORY_BOUND: dict[str, tuple[Callable[[Any], Any], int]] = {
    "scale and shift": (lambda x: 2 * x + 1, 2),
    "gelu": (jax.nn.gelu, 2),
    "transpose": (lambda x: x.T, 2),
    "softmax, rows of 4096": (lambda x: jax.nn.softmax(x.reshape(-1, 4096)), 2),
    "layer norm, rows of 1024": (lambda x: _layer_norm(x.reshape(-1, 1024)), 2),
    "row sums": (lambda x: x.sum(1), 1),
    "column sums": (lambda x: x.sum(0), 1),
    "cumulative sum of rows": (lambda x: jnp.cumsum(x, 1), 2),
}


def _seconds(function: Callable[..., Any], platform: str, *shapes: jax.ShapeDtypeStruct) -> float:
    with jax.default_device(jax.devices(platform)[0]):
        args = [
            jax.random.normal(jax.random.key(n), x.shape, x.dtype) for n, x in enumerate(shapes)
        ]
        return median_seconds(functools.partial(jax.jit(function), *args))


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_platforms", "kiln_cuda,cuda")
    array = jax.ShapeDtypeStruct((SIDE, SIDE), jnp.float32)
    copy = 2 * 4 * array.size / _seconds(jnp.copy, "cuda", array)
    print(f"{jax.devices()[0].device_kind}: a copy moves {copy / 1e12:.2f} TB/s.\n")
    print("| Kernel | kiln | Share of the limit | XLA:GPU |\n| --- | ---: | ---: | ---: |")
    for name, (function, passes) in MEMORY_BOUND.items():
        own, rival = (
            passes * 4 * array.size / _seconds(function, p, array) for p in ("kiln_cuda", "cuda")
        )
        print(
            f"| {name} | {own / 1e12:.2f} TB/s | {own / copy:.0%} | {rival / 1e12:.2f} TB/s |",
            flush=True,
        )
    for name, dtype, side in (
        ("bf16", jnp.bfloat16, 8192),
        ("bf16", jnp.bfloat16, 4096),
        ("TF32", jnp.float32, 8192),
    ):
        matrix = jax.ShapeDtypeStruct((side, side), dtype)
        own, rival = (
            2 * side**3 / _seconds(jnp.matmul, p, matrix, matrix) for p in ("kiln_cuda", "cuda")
        )
        print(
            f"| {name} product, side {side} | {own / 1e12:.0f} TFLOP/s | {own / rival:.0%} | "
            f"{rival / 1e12:.0f} TFLOP/s |",
            flush=True,
        )


if __name__ == "__main__":
    main()
