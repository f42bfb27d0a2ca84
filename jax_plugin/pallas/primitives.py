"""JAX primitives for kiln's `load` and `store`, which take a ref as the array that holds it."""

import json
from collections.abc import Sequence
from typing import Any

from jax._src import core, effects
from jax._src.interpreters import mlir


class _RefEffect(effects.Effect):  # type: ignore[misc]
    """Keeps JAX from dropping or hoisting an access to a ref that changes."""


_EFFECT = _RefEffect()
effects.lowerable_effects.add_type(_RefEffect)
effects.control_flow_allowed_effects.add_type(_RefEffect)

load_p = core.Primitive("load")
store_p = core.Primitive("store")
store_p.multiple_results = True


def own_call(
    ctx: Any, opcode: str, args: Sequence[Any], avals: Sequence[Any], attrs: Any, **options: Any
) -> Any:
    """The results of the custom call that kiln reads as that op."""
    types = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in avals]
    return mlir.custom_call(
        f"kiln_{opcode}",
        result_types=types,
        operands=args,
        backend_config=json.dumps(attrs),
        **options,
    ).results


def _loaded(ref: Any, *_: Any, sizes: tuple[int, ...], is_ordered: bool, **attrs: Any) -> Any:
    return core.ShapedArray(sizes, ref.dtype), {_EFFECT} if is_ordered else set()


def _lower_load(ctx: Any, *args: Any, is_ordered: bool, **attrs: Any) -> Any:
    return own_call(ctx, "load", args, ctx.avals_out, attrs, has_side_effect=is_ordered)


def _lower_store(ctx: Any, *args: Any, **attrs: Any) -> Any:
    return own_call(ctx, "store", args, (), attrs, has_side_effect=True)


load_p.def_effectful_abstract_eval(_loaded)
store_p.def_effectful_abstract_eval(lambda *_, **attrs: ((), {_EFFECT}))
mlir.register_lowering(load_p, _lower_load)
mlir.register_lowering(store_p, _lower_store)
