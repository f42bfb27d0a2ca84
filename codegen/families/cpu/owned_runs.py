"""A scatter on a CPU whose updates are sorted by owner. A task goes through only its own runs.

The nest has every turn for every owner, masked by a run's two ends. Those become a loop's bounds.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.unrolling import unroll
from jax_kiln.codegen.kernel.values import Load, Primitive, Within, mask_of, only, stride, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.records import record


class Runs(NamedTuple):
    nest: Nest
    loops: Index
    """The serial axes down to that of the turns, which goes from `start` up to `stop`."""
    start: Value
    stop: Value
    target: VectorTarget


@record
class RunSchedule:
    owners: int


def match(nest: Nest, target: Target) -> Runs | None:
    if not isinstance(target, VectorTarget) or not nest.serial or nest.grid[0] in nest.serial:
        return None
    match list({store.mask for store in nest.stores}):
        case [Primitive(opcode="and", args=(Within() as first, Within() as second))]:
            tests = first, second
        case _:
            return None
    for depth, turn in enumerate(nest.serial):
        limits = {stride(x.args[0], turn): x.args[0] for x in tests if x.args[0].high < x.size}
        if set(limits) == {1, -1}:
            start, stop = turn - limits[1], limits[-1] + turn + 1
            is_known = not (start.free | stop.free) & ~mask_of((nest.grid[0], *nest.serial[:depth]))
            if is_known and start.low >= 0 and stop.high <= turn.extent:
                return Runs(nest, nest.serial[: depth + 1], start, stop, target)
    return None


def schedules(r: Runs) -> Iterator[RunSchedule]:
    yield RunSchedule(r.nest.grid[0].extent)


def _whole_row(row: Nest, target: VectorTarget) -> Value | None:
    """Its axis, if that is a few vectors. With no inner loop, more rows are fetched at once."""
    if len(row.grid) != 1 or row.serial or row.grid[0].extent // target.lanes not in (2, 4):
        return None
    (axis,), offsets = row.grid, [store.offset for store in row.stores]
    offsets += [load.offset for load in only(Load, row.values)]
    is_dense = all(stride(offset, axis) in (0, 1) for offset in offsets)
    return axis if is_dense and not axis.extent % target.lanes else None


def build(r: Runs, schedule: RunSchedule, p: ProgramBuilder) -> None:
    (owner, *rest), within = r.nest.grid, r.nest.serial[len(r.loops) :]
    stores = [store._replace(mask=None) for store in r.nest.stores]
    row = Nest(tuple(x for x in rest if x not in r.loops), stores, within)
    with p.parallel((owner,)), p.loops(r.loops, r.start, r.stop):
        for each in unroll(row, ()) if 1 < volume(row.grid) < r.target.shortest_row else [row]:
            add_nest(p, each, r.target, _whole_row(each, r.target))
