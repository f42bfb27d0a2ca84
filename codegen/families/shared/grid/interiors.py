"""Gives a nest a second version without masks, for when its block is wholly in range.

Only the last of some partial blocks needs its masks, and a start that comes from data seldom does.
"""

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, substitute_nest
from jax_kiln.codegen.kernel.values import Within, mask_of, only, terms
from jax_kiln.codegen.loops.ir import Compute, If, Statement
from jax_kiln.hlo.dtypes import PRED, S64
from jax_kiln.hlo.scalar import Value

_FEWEST_POINTS = 256  # With fewer, the masks cost less than compiling twice.


def _safe_ranges(nest: Nest) -> dict[Value, range]:
    """For some indices that are the same all through the nest: where they make its tests hold."""
    own, ranges = mask_of(nest.regions.axes), dict[Value, range]()

    def reach(x: Value, coefficient: int) -> list[int]:
        span = ranges.get(x, range(x.low, x.high + 1))
        return sorted((coefficient * span[0], coefficient * span[-1]))

    for test in sorted(only(Within, nest.values), key=lambda x: len(terms(x.args[0])[0])):
        coefficients, constant = terms(test.args[0])
        if outer := [x for x, c in coefficients.items() if not x.free & own and c > 0]:
            x = max(
                outer, key=lambda x: reach(x, coefficients[x])[1] - reach(x, coefficients[x])[0]
            )
            others = [reach(y, c) for y, c in coefficients.items() if y is not x]
            low, high = (constant + sum(each[end] for each in others) for end in (0, 1))
            step, (first, last) = coefficients[x], reach(x, 1)
            safe = range(max(first, -(low // step)), min(last, (test.size - 1 - high) // step) + 1)
            if 0 < len(safe) <= last - first:
                ranges[x] = safe
    return ranges


def with_interior(nest: Nest) -> list[Statement]:
    ranges = _safe_ranges(nest) if nest.regions.trips(-1) >= _FEWEST_POINTS else {}
    if not ranges:
        return [Compute(nest)]
    b = builder_of(next(iter(ranges)))
    is_inside, narrowed = b.constant(True, PRED), {}
    for x, safe in ranges.items():
        is_inside &= b.within(x - safe.start, len(safe))
        narrowed[x] = b.to_index((x - safe.start).to(S64), 0, len(safe) - 1) + safe.start
    interior = substitute_nest(nest, narrowed)
    stores = [each for store in interior.stores for each in store.unless_known()]
    return [
        If(
            is_inside,
            [Compute(Nest(nest.grid, stores, nest.serial))] * bool(stores),
            [Compute(nest)],
        )
    ]
