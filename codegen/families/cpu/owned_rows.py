"""A scatter of whole rows on a CPU's threads. Each reads every index, and updates the rows it owns.

A row's updates keep their order, so the result is that of one thread.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.cost.vectors import CACHE_LINE
from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Axis, mask_of, terms, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.records import record

_SHORTEST_ROW_BYTES = 2 * CACHE_LINE  # For less, the mispredicted branch costs what is saved.
_FEWEST_THREAD_BYTES = 512  # A row's bytes times the threads, for the same reason.
_FEWEST_BYTES = 512 << 10
_MOST_OWNERS = 16


class RowScatter(NamedTuple):
    nest: Nest
    row: Value
    """The number of the row that an update goes to."""
    target: VectorTarget


@record
class OwnerSchedule:
    owners: int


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
    row = builder_of(store.offset).combine(*((x, step // pitch) for x, step in moving.items()))
    return RowScatter(nest, row - row.low, target) if row.high > row.low else None


def schedules(r: RowScatter) -> Iterator[OwnerSchedule]:
    yield OwnerSchedule(min(r.target.threads, _MOST_OWNERS, r.row.high + 1))


def build(r: RowScatter, schedule: OwnerSchedule, p: ProgramBuilder) -> None:
    nest, b = r.nest, builder_of(r.row)
    owner = b.new_axis(schedule.owners)
    is_own = b.within(r.row % schedule.owners - owner, 1)
    grid = tuple(x for x in nest.grid if x not in nest.serial)
    with p.parallel((owner,)), p.loops(nest.serial), p.when(is_own):
        add_nest(p, Nest(grid, nest.stores), r.target)
