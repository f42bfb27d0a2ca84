"""The dependence analysis: whether two iterations of a loop can touch the same element.

A recipe's steps, a batch of recurrences, a Pallas grid and a loop whose trips are shared out all
ask it. Each test proves that they cannot, and an axis for which none does is run in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import (
    Axis,
    Fold,
    Load,
    mask_of,
    reachable,
    stride,
    terms,
    volume,
)
from jax_kiln.codegen.loops.meanings import meaning
from jax_kiln.hlo.scalar import Index, Value

_MOST_ENUMERATED = 1 << 20  # Iterations.


class Access(NamedTuple):
    """`length` neighbouring elements of an array, or positions along one of its dimensions."""

    start: Value
    length: int = 1


def scanned_axes(nest: Nest) -> Index:
    """Those of its grid along which a point's value is made from the one before."""
    return tuple({scan.axes[0] for scan in nest.regions.scans})


def carried_axes(nest: Nest) -> Index:
    """Those of its grid with a loop-carried dependence, through memory or through a scan."""
    return nest.serial + scanned_axes(nest)


def digit_stride(offset: Value, axis: Value) -> int | None:
    """The stride of `axis` in `offset`, if the offset alone tells which step of the axis it is."""
    step = stride(offset, axis) or 0
    return step if step > 0 and offset // step % axis.extent is axis else None


def _by_digits(accesses: Sequence[Access], axes: Index) -> set[Value]:
    """The iterations' parts may interleave, as they do along an inner dimension."""
    if any(each.length > 1 for each in accesses):
        return set()
    strides = ({digit_stride(each.start, axis) for each in accesses} for axis in axes)
    return {
        axis for axis, own in zip(axes, strides, strict=True) if len(own) == 1 and None not in own
    }


def _by_bounds(accesses: Sequence[Access], axes: Index) -> set[Value]:
    """From the longest stride down, each must step over all that the rest can reach."""
    steps, lows, highs = set(), [], []
    for start, length in accesses:
        coefficients = {x: c for x, c in terms(start)[0].items() if x in axes}
        rest = builder_of(start).combine((start, 1), *((x, -c) for x, c in coefficients.items()))
        steps.add(tuple(sorted(coefficients.items(), key=lambda pair: -abs(pair[1]))))
        lows.append(rest.low)
        highs.append(rest.high + length)
    pending, separating = list(steps.pop()) if len(steps) == 1 else [], set()
    while pending:
        axis, step = pending.pop(0)
        if abs(step) < max(highs) - min(lows) + sum(abs(c) * x.high for x, c in pending):
            break
        separating.add(axis)
    return separating


def separating_axes(accesses: Sequence[Access], axes: Index) -> set[Value]:
    """Those of `axes` such that two iterations which differ in one share no element."""
    found = _by_bounds(accesses, axes)
    return found | _by_digits(accesses, tuple(axis for axis in axes if axis not in found))


def separating_axes_of_block(block: Sequence[Access], axes: Index) -> set[Value]:
    """The same for one block, with an access for each dimension, by trying every iteration.

    That serves an index map which is no sum of the axes, as long as it needs no data.
    """
    values = reachable(each.start for each in block)
    needs_more = mask_of(values) & ~mask_of(axes) or any(
        isinstance(x, (Load, Fold)) for x in values
    )
    if needs_more or not block or volume(axes) > _MOST_ENUMERATED:
        return set()
    points = np.indices([axis.extent for axis in axes]).reshape(len(axes), -1)
    known = dict(zip(axes, points, strict=True))
    for x in values:
        if not isinstance(x, Axis):
            known[x] = np.asarray(meaning(x, [known[arg] for arg in x.args]))
    origins = np.stack([np.broadcast_to(known[each.start], volume(axes)) for each in block], 1)
    if (origins % [each.length for each in block]).any():
        return set()
    _, first, which = np.unique(origins, return_index=True, return_inverse=True, axis=0)
    return {axis for axis in axes if (known[axis][first][which.ravel()] == known[axis]).all()}
