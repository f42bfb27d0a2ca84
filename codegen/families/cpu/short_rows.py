"""Elementwise work on many short rows, on a CPU, where a vector along one would be mostly idle.

A block of rows is seen as one long row. What depends only on the column, such as a bias, is read
from a pattern that repeats it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.families.cpu.vector_loops import Loops, add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import (
    builder_of,
    replace_axes,
    substitute_nest,
)
from jax_kiln.codegen.kernel.values import Fold, Load, only, stride, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.schedule.recipes import Recipe
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import INDEX
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_FEWEST_ELEMENTS = 1 << 14
_LONGEST_ROW = 3  # Vectors.


class ShortRows(NamedTuple):
    nest: Nest
    row: Value
    column: Value
    target: VectorTarget


@record
class ShortRowSchedule:
    rows: int
    """In a block."""
    blocks: int
    """In a task."""


def _is_flat(nest: Nest, row: Value, column: Value) -> bool:
    """Whether the row's number serves only to find elements of dense arrays."""

    def is_dense(offset: Value) -> bool:
        return (stride(offset, row), stride(offset, column)) == (column.extent, 1)

    elements = (x for x in nest.values if x.dtype is not INDEX and x.free & row.free)
    indexed = (x for x in elements if any(y.dtype is INDEX for y in x.args))
    are_plain = all(not x.mask and len(x.values) == 1 and is_dense(x.offset) for x in nest.stores)
    return are_plain and all(isinstance(x, Load) and is_dense(x.offset) for x in indexed)


def match(nest: Nest, target: Target) -> ShortRows | None:
    if not isinstance(target, VectorTarget) or len(nest.grid) != 2 or nest.serial:
        return None
    row, column = nest.grid
    lanes = min(target.lanes_of(nest.stores[0].values[0].dtype), 2 * target.lanes)
    is_short = column.extent < _LONGEST_ROW * lanes and column.extent % lanes
    if not is_short or volume(nest.grid) < _FEWEST_ELEMENTS or only(Fold, nest.values):
        return None
    return ShortRows(nest, row, column, target) if _is_flat(nest, row, column) else None


def schedules(s: ShortRows) -> Iterator[ShortRowSchedule]:
    rows, tasks = 2 * s.target.lanes, Loops(Recipe.of(s.nest), s.target).tasks(s.column)
    yield ShortRowSchedule(rows, ceil_div(s.row.extent // rows, tasks))


def _as_one_row(s: ShortRows, first: Value, rows: int, p: ProgramBuilder) -> Nest:
    """Fills the patterns, and returns the work of the block whose `first` row is given."""
    b, length, by_row = builder_of(first), s.column.extent, s.row.free
    lane, place = b.new_axis(rows), b.new_axis(rows * length)
    used = [arg for user in s.nest.values if user.free & by_row for arg in user.args]
    repeated = {}
    for x in dict.fromkeys([*used, *(store.values[0] for store in s.nest.stores)]):
        if x.free and not x.free & by_row and x.dtype is not INDEX:
            pattern = p.local(x.dtype, place.extent)
            filling = Store(pattern, lane * length + s.column, (x,))
            add_nest(p, Nest((s.column, lane), [filling]), s.target)
            repeated[x] = b.load(pattern, x.dtype, place)
    # In a dense array, a column past the end of its row is in the next one.
    positions = repeated | {s.row: first, s.column: place}
    return substitute_nest(s.nest, positions, lambda axes: (place,) if axes else ())


def build(s: ShortRows, schedule: ShortRowSchedule, p: ProgramBuilder) -> None:
    b, rows = builder_of(s.row), schedule.rows
    count, rest = divmod(s.row.extent, rows)
    task, turn = b.new_axis(ceil_div(count, schedule.blocks)), b.new_axis(schedule.blocks)
    first = b.cap(task * schedule.blocks + turn, count - 1) * rows
    with p.parallel((task,)):
        block = _as_one_row(s, first, rows, p)
        with p.loops((turn,), stop=b.cap(count - task * schedule.blocks, schedule.blocks)):
            add_nest(p, block, s.target)
        if rest:
            last = b.new_axis(rest)
            with p.when(b.within(task, 1)):
                add_nest(p, replace_axes(s.nest, {s.row: (last + count * rows, (last,))}), s.target)
