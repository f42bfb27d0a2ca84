"""Products of small integers, with two or four steps of the depth packed into each factor."""

import functools
import operator

from jax_kiln.codegen.families.products import Product
from jax_kiln.codegen.kernel.substitution import builder_of, substitute
from jax_kiln.codegen.kernel.values import Convert, Load, only, stride, terms
from jax_kiln.codegen.loops.ir import PAIRS, QUADS
from jax_kiln.hlo.dtypes import PRED, S8, S16, S32, U8
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

_FITTING = {4: (PRED, S8), 2: (PRED, S8, U8, S16)}


def _fits(x: Value, count: int) -> bool:
    return isinstance(x, Convert) and x.dtype is S32 and x.args[0].dtype in _FITTING[count]


def _as_stored(p: Product, x: Value, group: Value, count: int) -> Value | None:
    """One wide load, if the steps lie in memory just as they are to be packed."""
    load, last = x.args[0], p.k[-1]
    if not isinstance(load, Load) or load.mask or load.dtype.bits * count != 32:
        return None
    uses = [y for y in p.nest.values if load in y.args] + [y for y in p.nest.values if x in y.args]
    is_alone = (
        sum(y.buffer == load.buffer for y in only(Load, p.nest.values)) == 1 and len(uses) == 2
    )
    if not is_alone or stride(load.offset, last) != 1 or last.extent % count:
        return None
    (offset,) = substitute([load.offset], {last: group * count})
    coefficients, constant = terms(offset)
    is_aligned = not any(each % count for each in (constant, *coefficients.values()))
    return builder_of(x).load(load.buffer, S32, offset // count) if is_aligned else None


def _packed(x: Value, last: Value, group: Value, count: int) -> Value:
    b, bits, parts = builder_of(x), 32 // count, []
    for n in range(count):
        position = group * count + n
        (part,) = substitute([x], {last: b.cap(position, last.extent - 1)})
        part = b.within(position, last.extent).where(part, 0)  # The depth may end in zeros.
        parts.append((part if n == count - 1 else part & (1 << bits) - 1) << bits * n)
    return functools.reduce(operator.or_, parts)


def in_lanes(p: Product, most: int) -> Product:
    """With up to `most` steps in each 32-bit lane, if both factors are narrow enough."""
    *outer, last = p.k
    for count, packing in ((4, QUADS), (2, PAIRS)):
        if count <= most and last.extent > count and _fits(p.a, count) and _fits(p.b, count):
            group = builder_of(last).new_axis(ceil_div(last.extent, count))
            a, b = (
                _as_stored(p, x, group, count) or _packed(x, last, group, count) for x in (p.a, p.b)
            )
            return p._replace(a=a, b=b, k=(*outer, group), precision=packing)
    return p
