"""An LU factorisation's permutation in one kernel, on a GPU.

JAX's general rule swaps two elements at a time, which takes several launches for each pivot. Here
every row goes through all the swaps by itself.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax.linalg import lu_pivots_to_permutation_p

from jax_kiln.platforms import is_gpu
from jax_kiln.traced_rules import traced_rule


def _permutation(pivots: Any, permutation_size: int) -> Any:
    count, shape = pivots.shape[-1], (*pivots.shape[:-1], permutation_size)

    def undo(done: Any, rows: Any) -> Any:
        row = jnp.int32(count - 1 - done)
        pivot = lax.dynamic_slice_in_dim(pivots, row, 1, -1)
        return jnp.where(rows == row, pivot, jnp.where(rows == pivot, row, rows))

    rows = jnp.zeros_like(pivots, shape=shape) + lax.iota(jnp.int32, permutation_size)
    return lax.fori_loop(0, count, undo, rows)


def _lower(ctx: Any, pivots: Any, **params: Any) -> Any:
    (aval,) = ctx.avals_in
    if any(aval.sharding.spec) or not all(isinstance(n, int) and n for n in aval.shape):
        return mlir._lowerings[lu_pivots_to_permutation_p].rule(ctx, pivots, **params)
    return traced_rule(_permutation)(ctx, pivots, **params)


def open_gate(platforms: Sequence[str]) -> None:
    for platform in filter(is_gpu, platforms):
        mlir.register_lowering(lu_pivots_to_permutation_p, _lower, platform=platform)
