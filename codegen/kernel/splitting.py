"""Cuts a nest where its tests of position change, as at the seams of a concatenation or a pad.

Each part then computes only what is there, and loads it without a mask.
"""

import itertools

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.substitution import builder_of, replace_axes
from jax_kiln.codegen.kernel.values import Fold, Load, Reduce, Within, only, terms
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

_MOST_PARTS = 6
_LEAST_WORK = 1 << 17  # Operations. More parts take longer to compile.
_SHORTEST_ROW = 16
_WORTH_SPLITTING = 0.75  # The share of the work that may be left.


def _work(nest: Nest) -> int:
    weights = (
        (x, 2 + 2 * bool(x.mask) if isinstance(x, Load) else is_arithmetic(x)) for x in nest.values
    )
    stores = sum(2 * nest.regions.trips(store.offset.free) for store in nest.stores)
    return stores + sum(weight * nest.regions.trips(x.free) for x, weight in weights if weight)


def _seams(nest: Nest, axis: Value) -> list[int]:
    seams = {0, axis.extent}
    for test in only(Within, nest.values):
        coefficients, constant = terms(test.args[0])
        if list(coefficients) == [axis]:
            step = coefficients[axis]
            ends = (
                (-constant, test.size - constant)
                if step > 0
                else (constant + 1 - test.size, constant + 1)
            )
            seams.update(min(max(ceil_div(end, abs(step)), 0), axis.extent) for end in ends)
    return sorted(seams)


def _part(nest: Nest, axis: Value, start: int, stop: int) -> Nest:
    within = builder_of(axis).new_axis(stop - start)
    part = replace_axes(nest, {axis: (within + start, (within,))})
    return Nest(part.grid, [x for store in part.stores for x in store.unless_known()])


def split_along(nest: Nest, axis: Value) -> list[Nest]:
    """A part between each two seams of `axis`."""
    parts = (_part(nest, axis, *span) for span in itertools.pairwise(_seams(nest, axis)))
    return [part for part in parts if part.stores]


def split_at_seams(nest: Nest, most: int = _MOST_PARTS) -> list[Nest]:
    folds = only(Fold, nest.values)
    if nest.serial or len(only(Reduce, folds)) < len(folds) or not only(Within, nest.values):
        return [nest]
    if (work := _work(nest)) < _LEAST_WORK:
        return [nest]
    for axis in nest.grid:
        spans = len(_seams(nest, axis)) - 1
        is_folded = any(axis in fold.axes for fold in folds)
        is_short = axis is nest.grid[-1] and axis.extent < _SHORTEST_ROW * spans
        if 1 < spans <= most and not is_folded and not is_short:
            parts = split_along(nest, axis)
            largest = max(parts, key=_work)  # Its masks may go only with the next axis's seams.
            finer = split_at_seams(largest, most + 1 - len(parts))
            parts = [*(part for part in parts if part is not largest), *finer]
            if sum(map(_work, parts)) <= _WORTH_SPLITTING * work:
                return parts
    return [nest]
