"""Products of narrow numbers, with two or four steps of the depth packed into each factor."""

import functools
import operator

from jax_kiln.codegen.kernel import bfloats
from jax_kiln.codegen.kernel.substitution import builder_of, substitute
from jax_kiln.codegen.kernel.values import Bitcast, Convert, Load, stride, terms
from jax_kiln.codegen.loops.ir import BF16_PAIRS, PAIRS, QUADS, SIGNED_QUADS, STEPS_IN_A_LANE
from jax_kiln.codegen.schedule.products import Product
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.dtypes import PRED, S8, S16, S32, U8
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

_FITTING = {QUADS: (PRED, S8), SIGNED_QUADS: (PRED, S8), PAIRS: (PRED, S8, U8, S16)}


def _code(x: Value, packing: str) -> Value | None:
    """An s32 whose low bits are what a lane holds of `x`, if it fits."""
    if packing == BF16_PAIRS:
        return bfloats.exact_code(x)
    fits = isinstance(x, Convert) and x.dtype is S32 and x.args[0].dtype in _FITTING[packing]
    return x if fits else None


def _as_stored(code: Value, last: Value, group: Value, count: int) -> Value | None:
    """One wide load, if the steps lie in memory just as they are to be packed."""
    load = code.args[0] if isinstance(code, Convert) else code
    load = load.args[0] if isinstance(load, Bitcast) else load
    if not isinstance(load, Load) or load.mask or load.dtype.bits * count != 32:
        return None
    if stride(load.offset, last) != 1 or last.extent % count:
        return None
    (offset,) = substitute([load.offset], {last: group * count})
    coefficients, constant = terms(offset)
    if any(each % count for each in (constant, *coefficients.values())):
        return None
    return builder_of(code).load(load.buffer, S32, offset // count)


def _packed(code: Value, last: Value, group: Value, count: int) -> Value:
    b, bits, parts = builder_of(code), 32 // count, []
    for n in range(count):
        position = group * count + n
        (part,) = substitute([code], {last: b.cap(position, last.extent - 1)})
        part = b.within(position, last.extent).where(part, 0)  # The depth may end in zeros.
        parts.append((part if n == count - 1 else part & (1 << bits) - 1) << bits * n)
    return functools.reduce(operator.or_, parts)


def in_lanes(p: Product, target: VectorTarget) -> Product:
    """With several steps in each 32-bit lane, if both factors are narrow enough."""
    *outer, last = p.k
    for packing, count in STEPS_IN_A_LANE.items():
        if packing in target.packings() and last.extent > count:
            if (left := _code(p.a, packing)) and (right := _code(p.b, packing)):
                group = builder_of(last).new_axis(ceil_div(last.extent, count))
                a, b = (
                    _as_stored(x, last, group, count) or _packed(x, last, group, count)
                    for x in (left, right)
                )
                return p._replace(a=a, b=b, k=(*outer, group), precision=packing)
    return p
