"""Sorts on a CPU: a task copies the keys of one row at a time, sorts them, and uses the order."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Argsort, Result, only, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Sort
from jax_kiln.codegen.schedule.tasks import items_per_task
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_ELEMENTS_PER_TASK = 1024


class RowSort(NamedTuple):
    nest: Nest
    sort: Argsort
    order: Value
    """The sort's result, as the nest uses it."""
    rows: Index
    target: VectorTarget


@record
class SortSchedule:
    rows_per_task: int


def match(nest: Nest, target: Target) -> RowSort | None:
    for result in only(Result, nest.values):
        if isinstance(result.fold, Argsort) and isinstance(target, VectorTarget):
            rows = tuple(axis for axis in nest.grid if axis not in result.fold.axes)
            return RowSort(nest, result.fold, result, rows, target)
    return None


def schedules(s: RowSort) -> Iterator[SortSchedule]:
    count, fewest = volume(s.rows), ceil_div(_ELEMENTS_PER_TASK, volume(s.sort.axes))
    yield SortSchedule(items_per_task(count, fewest))


def _from_sorted_keys(s: RowSort, sorted_key: Value) -> Nest | None:
    """The nest without the order, if it uses that only to gather the keys."""
    if s.sort.less or not s.target.sorts_in_vectors(sorted_key.dtype):
        return None
    (axis,) = s.sort.axes
    (gathered,) = substitute(s.sort.args, {axis: builder_of(axis).to_index(s.order, 0, axis.high)})
    nest = substitute_nest(s.nest, {gathered: sorted_key})
    return None if only(Argsort, nest.values) else nest


def build(s: RowSort, schedule: SortSchedule, p: ProgramBuilder) -> None:
    (axis,), count, size = s.sort.axes, volume(s.rows), schedule.rows_per_task
    b = builder_of(axis)
    task, turn = b.new_axis(ceil_div(count, size)), b.new_axis(size)
    row = unflatten_index(b.cap(task * size + turn, count - 1), [each.extent for each in s.rows])
    positions = dict(zip(s.rows, row, strict=True))
    keys = substitute(s.sort.args, positions)
    stores = [Store(p.local(key.dtype, axis.extent), axis, (key,)) for key in keys]
    if using := _from_sorted_keys(s, b.load(stores[0].buffer, keys[0].dtype, axis)):
        order, using = stores[0].buffer, substitute_nest(using, positions)
    else:
        order = p.local(S32, axis.extent)
        using = substitute_nest(s.nest, positions | {s.order: b.load(order, S32, axis)})
    with p.parallel((task,)), p.loops((turn,), stop=b.cap(count - task * size, size)):
        add_nest(p, Nest((axis,), stores), s.target)
        p.add(Sort(order, tuple(store.buffer for store in stores), s.sort.less))
        add_nest(p, Nest((axis,), using.stores), s.target)
