"""`pallas_call`, which JAX itself compiles only for TPUs and some GPUs."""

from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir

from jax_kiln.gates import lowering_rules


def lower(ctx: Any, *args: Any, **params: Any) -> Any:
    if params["interpret"]:
        return mlir._lowerings[ctx.primitive].rule(ctx, *args, **params)
    from jax_kiln.pallas.lowering import lower_call

    return lower_call(ctx, *args, **params)


def open_gate(platforms: Sequence[str]) -> None:
    # By name, since importing Pallas for its primitive would slow every program's start.
    lowering_rules.BY_NAME["pallas_call"] = lower
