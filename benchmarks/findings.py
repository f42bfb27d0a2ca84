"""What taking the profiler's advice gains, on a program with each of the problems that it finds."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_kiln

Case = tuple[Any, Any, tuple[Any, ...]]
"""A jitted function, the same after the advice, and their arguments."""


def _numbers(*shape: int) -> Any:
    return np.random.default_rng(0).random(shape, np.float32)


def _donation() -> Case:
    def step(state: dict[str, Array], row: Array) -> dict[str, Array]:
        return {"table": state["table"].at[7].add(row)}

    args = {"table": _numbers(8192, 1024)}, _numbers(1024)
    return jax.jit(step), jax.jit(step, donate_argnames="state"), args


def _copy_in_a_loop() -> Case:
    def keeping_all(table: Array) -> Array:
        def step(n: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            table, before = carry
            return table.at[n].add(before[n - 1]), table

        return lax.fori_loop(1, 100, step, (table, table))[0]

    def keeping_a_row(table: Array) -> Array:
        def step(n: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            table, row_before = carry
            return table.at[n].add(row_before), table[n]

        return lax.fori_loop(1, 100, step, (table, table[0]))[0]

    return jax.jit(keeping_all), jax.jit(keeping_a_row), (_numbers(512, 1024),)


def _callback_in_a_loop() -> Case:
    def descend(x: Array, logs_each_step: bool) -> Any:
        def step(x: Array, _: None) -> tuple[Array, Array]:
            if logs_each_step:
                jax.debug.callback(float, x[0])
            return jnp.cos(x), x[0]

        return lax.scan(step, x, length=200)

    slow, mended = (jax.jit(functools.partial(descend, logs_each_step=x)) for x in (True, False))
    return slow, mended, (_numbers(1024),)


def _f64() -> Case:
    def features(x: Array, dtype: Any) -> Array:
        return jnp.tanh(x * np.linspace(0, 1, 512, dtype=dtype)).sum(1)

    slow, mended = (jax.jit(functools.partial(features, dtype=x)) for x in (None, np.float32))
    return slow, mended, (_numbers(4096, 512),)


def _one_thread() -> Case:
    def unshuffle(x: Array, order: Array, is_unique: bool) -> Array:
        return jnp.zeros_like(x).at[order].set(x, unique_indices=is_unique)

    slow, mended = (jax.jit(functools.partial(unshuffle, is_unique=x)) for x in (False, True))
    return slow, mended, (_numbers(1 << 21), np.random.default_rng(0).permutation(1 << 21))


CASES: dict[str, Callable[[], Case]] = {
    "donation": _donation,
    "copy in a loop": _copy_in_a_loop,
    "callback in a loop": _callback_in_a_loop,
    "f64": _f64,
    "one thread": _one_thread,
}


def _seconds(function: Any, args: tuple[Any, ...]) -> float:
    fresh = jax.block_until_ready(jax.tree.map(jnp.array, args))
    start = time.perf_counter()
    jax.block_until_ready(function(*fresh))
    jax.effects_barrier()
    return time.perf_counter() - start


def main() -> None:
    jax.config.update("jax_platforms", "kiln")
    print("| Finding | Found before | Found after | Gain |\n| --- | --- | --- | ---: |")
    for kind, case in CASES.items():
        with jax.enable_x64(kind == "f64"):
            *functions, args = case()
            reports = [jax_kiln.explain(each, *args) for each in functions]
            rounds = [[_seconds(each, args) for each in functions] for _ in range(15)]
        before, after = (", ".join(x.kind for x in each.findings) or "nothing" for each in reports)
        slow, mended = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {kind} | {before} | {after} | {slow / mended:.1f}x |")


if __name__ == "__main__":
    main()
