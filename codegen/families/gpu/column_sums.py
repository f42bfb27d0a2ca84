"""Work on whole rows together with sums down the columns, on a GPU.

A norm's gradient has both. A task takes a chunk of rows in turn, and keeps that chunk's sums.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import (
    Dot,
    Fold,
    Reduce,
    mask_of,
    only,
    reachable,
    stride,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Block
from jax_kiln.codegen.schedule.recipes import in_one_tile
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import power_of_two_above
from jax_kiln.support.records import record

_SHORTEST_ROW, _LONGEST_ROW = 64, 8192
_FEWEST_TASKS = 32


class ColumnSums(NamedTuple):
    column: Value
    chunks: Index
    sums: list[Reduce]
    """They all have the same axes, which run through the rows of a chunk."""
    of_rows: list[Store]
    of_chunks: list[Store]


@record
class ColumnSchedule:
    warps: int


def match(nest: Nest, target: Target) -> ColumnSums | None:
    if not isinstance(target, TileTarget) or nest.serial or len(nest.stores) < 2:
        return None
    folds, grid = only(Fold, nest.values), mask_of(nest.grid)
    if any(not isinstance(x, Reduce) or isinstance(x, Dot) or x.is_ordered for x in folds):
        return None
    sums = [x for x in only(Reduce, folds) if not mask_of(x.axes) & grid]
    columns = {x.axes for x in folds if x not in sums}
    if len({(x.axes, x.free) for x in sums}) != 1 or [len(x) for x in columns] != [1]:
        return None
    ((column,),), kept = columns, sums[0].free
    of_chunks = [x for x in nest.stores if not set(sums).isdisjoint(reachable(x.inputs()))]
    of_rows = [x for x in nest.stores if x not in of_chunks]
    if any(x.offset.free != kept or stride(x.offset, column) != 1 for x in of_chunks):
        return None
    if any(not set(sums).isdisjoint(reachable(x.args)) for x in sums):
        return None
    free = mask_of(value for store in of_rows for value in store.inputs())
    chunks = tuple(x for x in nest.grid if x.free & kept and x is not column)
    # The rows have axes of their own, which the chunks' axes and the sums' can run through.
    own = [x for x in nest.grid if x.free & free & ~kept]
    others = (*(x for x in chunks if not x.free & free), *sums[0].axes)
    is_large = volume(chunks) >= _FEWEST_TASKS and _SHORTEST_ROW <= column.extent <= _LONGEST_ROW
    if not is_large or volume(own) != volume(others):
        return None
    places = unflatten_index(flat_index(others, builder_of(column)), [x.extent for x in own])
    rows = substitute_nest(Nest((), of_rows), dict(zip(own, places, strict=True)))
    return ColumnSums(column, chunks, sums, rows.stores, of_chunks)


def schedules(c: ColumnSums) -> Iterator[ColumnSchedule]:
    counts = (power_of_two_above(c.column.extent) // per_warp for per_warp in (256, 512, 128))
    return map(ColumnSchedule, dict.fromkeys(min(max(count, 1), 16) for count in counts))


def build(c: ColumnSums, schedule: ColumnSchedule, p: ProgramBuilder) -> None:
    b, block = builder_of(c.column), Block(c.column, power_of_two_above(c.column.extent))

    def add(stores: list[Store]) -> None:
        p.add(in_one_tile(Nest((c.column,), stores), {c.column: block}))

    starts, steps, totals = list[Store](), list[Store](), dict[Value, Value]()
    for fold in c.sums:
        numbers = [p.local(x.dtype, c.column.extent) for x in fold.inits]
        olds = [b.load(n, x.dtype, c.column) for n, x in zip(numbers, fold.inits, strict=True)]
        args = dict(zip(fold.combiner.formals, (*olds, *fold.inputs), strict=True))
        for n, new in enumerate(substitute(fold.combiner.results, args)):
            starts.append(Store(numbers[n], c.column, (fold.inits[n],)))
            steps.append(Store(numbers[n], c.column, (new,)))
            totals[b.result(fold, n, new.dtype)] = olds[n]
    p.program.warps = schedule.warps
    with p.parallel(c.chunks):
        add(starts)
        with p.loops(c.sums[0].axes):
            add(c.of_rows + steps)
        add(substitute_nest(Nest((), c.of_chunks), totals).stores)
