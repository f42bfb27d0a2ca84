"""The right side of the branch cut in a complex square root.

jaxlib expands `sqrt` before any plugin sees it, and its expansion treats -0.0 as positive.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir

from jax_kiln.traced_rules import traced_rule


def _on_the_side_of(z: Any, root: Any) -> Any:
    return lax.complex(root.real, jnp.copysign(root.imag, z.imag))


def _lower(ctx: Any, z: Any, **params: Any) -> Any:
    roots = mlir._lowerings[lax.sqrt_p].rule(ctx, z, **params)
    if not jnp.issubdtype(ctx.avals_in[0].dtype, jnp.complexfloating):
        return roots
    both = ctx.replace(primitive=None, avals_in=[*ctx.avals_in, *ctx.avals_out])
    return traced_rule(_on_the_side_of)(both, z, *roots)


def open_gate(platforms: Sequence[str]) -> None:
    for platform in platforms:
        mlir.register_lowering(lax.sqrt_p, _lower, platform=platform)
