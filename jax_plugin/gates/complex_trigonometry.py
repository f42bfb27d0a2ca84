"""Complex `sin` and `cos` that are finite wherever their true values are.

JAX expands both in terms of `expm1`, which overflows first. kiln has better ones of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo


def _lower(
    platforms: Sequence[str], usual: Any, op: Callable[[Any], Any], ctx: Any, z: Any, **params: Any
) -> Any:
    is_ours = set(ctx.platforms or ctx.module_context.platforms) <= set(platforms)
    if not is_ours or not jnp.issubdtype(ctx.avals_in[0].dtype, jnp.complexfloating):
        return usual(ctx, z, **params)
    return [mlir.lower_with_sharding_in_types(ctx, op(z), ctx.avals_out[0])]


def open_gate(platforms: Sequence[str]) -> None:
    """A platform's own rule would put a branch around each real sine of a multi-platform export."""
    for primitive, op in ((lax.sin_p, stablehlo.sine), (lax.cos_p, stablehlo.cosine)):
        usual = mlir._lowerings[primitive].rule
        mlir.register_lowering(primitive, functools.partial(_lower, platforms, usual, op))
