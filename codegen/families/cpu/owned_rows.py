"""A scatter of whole rows on a CPU's threads. Each reads every index, and updates the rows it owns.

A row's updates keep their order, so the result is that of one thread.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.cost.vectors import CACHE_LINE
from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Axis, Load, mask_of, only, stride, terms, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.target import FEWEST_FOR_MORE_KERNELS, Target, VectorTarget
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_SHORTEST_ROW_BYTES = 2 * CACHE_LINE  # For less, listing the updates costs what is saved.
_FEWEST_THREAD_BYTES = 512  # A row's bytes times the threads, for the same reason.
_FEWEST_BYTES = 512 << 10
_MOST_OWNERS = 16
_STRIPE_BYTES = 16 << 10  # A prefetcher runs on past a row, and takes the next owner's lines.
_FEWEST_STRIPES = 16  # For each owner, so that the updates are spread evenly.
_BLOCK = 1024  # Updates.


class RowScatter(NamedTuple):
    nest: Nest
    row: Value
    """The number of the row that an update goes to."""
    pitch_bytes: int
    target: VectorTarget


@record
class OwnerSchedule:
    owners: int
    stripe: int
    """How many neighbouring rows have one owner."""


def _streams_updates(nest: Nest, row_axes: int) -> bool:
    """Whether it reads them from an array in order. An owner then fetches those it skips, too."""
    rows = (x for x in only(Load, nest.values) if x.free & row_axes)
    return any(stride(x.offset, nest.serial[-1]) for x in rows)


def match(nest: Nest, target: Target) -> RowScatter | None:
    if not isinstance(target, VectorTarget) or target.threads < 2 or len(nest.stores) > 1:
        return None
    (store,), serial = nest.stores, mask_of(nest.serial)
    coefficients, _ = terms(store.offset)
    moving = {x: step for x, step in coefficients.items() if x.free & serial}
    within = {x: step for x, step in coefficients.items() if x not in moving}
    if not moving or mask_of(moving) & ~serial or nest.regions.of_fold:
        return None
    if not all(isinstance(x, Axis) and step > 0 for x, step in within.items()):
        return None
    pitch, itemsize = math.gcd(*moving.values()), store.values[0].dtype.itemsize
    length = sum(x.high * step for x, step in within.items()) + len(store.values)
    nbytes = volume(within) * len(store.values) * itemsize
    is_long = nbytes >= max(_SHORTEST_ROW_BYTES, _FEWEST_THREAD_BYTES // target.threads)
    if length > pitch or not is_long or nbytes * volume(nest.serial) < _FEWEST_BYTES:
        return None
    if target.threads < FEWEST_FOR_MORE_KERNELS and _streams_updates(nest, mask_of(within)):
        return None
    row = builder_of(store.offset).combine(*((x, step // pitch) for x, step in moving.items()))
    return RowScatter(nest, row - row.low, pitch * itemsize, target) if row.high > row.low else None


def schedules(r: RowScatter) -> Iterator[OwnerSchedule]:
    rows = r.row.high + 1
    owners = min(r.target.threads, _MOST_OWNERS, rows)
    stripe = min(ceil_div(_STRIPE_BYTES, r.pitch_bytes), ceil_div(rows, owners * _FEWEST_STRIPES))
    yield OwnerSchedule(owners, stripe)


def build(r: RowScatter, schedule: OwnerSchedule, p: ProgramBuilder) -> None:
    """An owner lists its updates of a block, with no branch to mispredict, and then does them."""
    nest, b, count = r.nest, builder_of(r.row), volume(r.nest.serial)
    size = min(count, _BLOCK)
    owner, block, look, turn = map(b.new_axis, (schedule.owners, ceil_div(count, size), size, size))
    listed, length, zero = p.local(S32, size), p.local(S32, 1), b.index(0)

    def update(number: Value) -> dict[Value, Value]:
        places = unflatten_index(b.cap(number, count - 1), [axis.extent for axis in nest.serial])
        return dict(zip(nest.serial, places, strict=True))

    def new_axes(axes: Index) -> Index:
        return tuple(dict.fromkeys(turn if axis in nest.serial else axis for axis in axes))

    (row,) = substitute([r.row], update(number := block * size + look))
    is_own = b.within(row // schedule.stripe % schedule.owners - owner, 1)
    so_far = b.load(length, S32, zero)
    noting = Store(listed, b.to_index(so_far, 0, size - 1), (number.to(S32),))
    next_own = b.to_index(b.load(listed, S32, turn), 0, count - 1)
    stores = substitute_nest(nest, update(next_own), new_axes).stores
    with p.parallel((owner,)), p.loops((block,)):
        add_nest(p, Nest((), [Store(length, zero, (b.constant(0, S32),))]), r.target)
        with p.loops((look,), stop=b.cap(count - block * size, size)):
            counting = Store(length, zero, (so_far + is_own.to(S32),))
            add_nest(p, Nest((), [noting, counting]), r.target)
        with p.loops((turn,), stop=b.to_index(so_far, 0, size)):
            add_nest(p, Nest(tuple(x for x in nest.grid if x not in nest.serial), stores), r.target)
