"""Work on many rows of a few vectors each that needs their totals, as a softmax or a norm does.

One such row is a long chain of dependent instructions. So a block of rows goes through each
reduction together, and what a later stage needs waits in a local buffer.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.families.cpu.vector_loops import Loops, add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute_nest
from jax_kiln.codegen.kernel.values import Fold, Reduce, mask_of, only, stride, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.schedule.recipes import Recipe
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import INDEX, TUPLE
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_ROWS = 64
_FEWEST_ELEMENTS = 1 << 15  # Fewer do not pay for compiling the stages.
_LONGEST_ROW = 8  # Vectors. A longer row has enough work of its own to overlap.


class RowBlocks(NamedTuple):
    loops: Loops
    row: Value
    column: Value


@record
class RowBlockSchedule:
    blocks: int
    """In a task. The last task also has the rows that are left over."""


def match(nest: Nest, target: Target) -> RowBlocks | None:
    if not isinstance(target, VectorTarget) or len(nest.grid) != 2 or nest.serial:
        return None
    (row, column), folds = nest.grid, only(Fold, nest.values)
    if row.extent < _ROWS or volume(nest.grid) < _FEWEST_ELEMENTS:
        return None
    are_of_rows = all(
        isinstance(x, Reduce) and not x.is_ordered and x.axes == (column,) and x.free == row.free
        for x in folds
    )
    if not are_of_rows:
        return None
    loops = Loops(Recipe.of(nest), target)
    if not target.shortest_row <= column.extent <= _LONGEST_ROW * loops.lanes:
        return None
    loads = (x for region in nest.regions.of_fold.values() for x in region.loads)
    is_dense = all(stride(x.offset, column) in (0, 1) for x in loads)
    return RowBlocks(loops, row, column) if is_dense else None


def schedules(r: RowBlocks) -> Iterator[RowBlockSchedule]:
    tasks = r.loops.tasks(r.loops.axes()[0])
    yield RowBlockSchedule(ceil_div(r.row.extent // _ROWS, tasks))


def _stages(r: RowBlocks) -> list[list[Value]]:
    """What is kept between stages: all that follows from a row's totals alone, and such elements
    as are too costly to compute twice."""
    nest, depths = r.loops.nest, dict[Value, int]()
    for x in nest.values:
        depths[x] = isinstance(x, Fold) + max((depths[arg] for arg in x.args), default=0)
    users = (x for x in nest.values if x.free & r.column.free or x.dtype in (INDEX, TUPLE))
    used = [*(arg for x in users for arg in x.args), *(x for y in nest.stores for x in y.inputs())]
    of_rows = (x for x in used if depths[x] and not x.free & r.column.free)
    kept = {x for x in of_rows if x.dtype not in (INDEX, TUPLE)}
    kept |= {x for x, _ in r.loops.staged() if x.free == mask_of(nest.grid)}
    ordered = sorted(kept, key=lambda x: (depths[x], x.free, x.number))
    return [list(same) for _, same in itertools.groupby(ordered, lambda x: (depths[x], x.free))]


def build(r: RowBlocks, schedule: RowBlockSchedule, p: ProgramBuilder) -> None:
    """The last block steps back to be whole, and stores only the rows that are new."""
    b, target, (_, row, column) = builder_of(r.row), r.loops.target, r
    whole, count = row.extent // _ROWS, ceil_div(row.extent, _ROWS)
    task, lane = b.new_axis(ceil_div(whole, schedule.blocks)), b.new_axis(_ROWS)
    block = task * schedule.blocks + (turn := b.new_axis(schedule.blocks + count - whole))
    first = b.cap(block * _ROWS, row.extent - _ROWS)
    in_last = count - (task.extent - 1) * schedule.blocks
    turns = (task + 1) // task.extent * (in_last - schedule.blocks) + schedule.blocks
    known = {row: first + lane}
    with p.parallel((task,)), p.loops((turn,), stop=turns):
        for values in _stages(r):
            is_wide = values[0].free & column.free
            place, grid = (
                (lane * column.extent + column, (lane, column)) if is_wide else (lane, (lane,))
            )
            buffers = {x: p.local(x.dtype, volume(grid)) for x in values}
            stores = [Store(buffer, place, (x,)) for x, buffer in buffers.items()]
            add_nest(p, substitute_nest(Nest(grid, stores), known), target)
            known |= {x: b.load(buffer, x.dtype, place) for x, buffer in buffers.items()}
        with p.loops((lane,), start=block * _ROWS - first if count > whole else None):
            add_nest(p, substitute_nest(Nest((column,), r.loops.nest.stores), known), target)
