"""kiln's own `lgamma`, and its `digamma` for all types but f64.

JAX 0.12 expands each into over a thousand ops, except for `cpu`, where it writes a custom call.
kiln reads that call as one op.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax._src.interpreters import mlir


def _lower(primitive: Any, for_cpu: Any, usual: Any, ctx: Any, x: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        return usual.rule(ctx, x)
    is_expanded = primitive is lax.digamma_p and ctx.avals_in[0].dtype == np.float64
    entry = mlir._lowerings[primitive] if is_expanded else for_cpu
    return entry.rule(ctx, x)


def open_gate(platforms: Sequence[str]) -> None:
    rules = mlir._platform_specific_lowerings
    for primitive in (lax.lgamma_p, lax.digamma_p):
        for_cpu, general = rules["cpu"].get(primitive), mlir._lowerings[primitive]
        for platform in platforms if for_cpu else ():
            usual = rules[platform].get(primitive) or general
            rule = functools.partial(_lower, primitive, for_cpu, usual)
            mlir.register_lowering(primitive, rule, platform=platform)
