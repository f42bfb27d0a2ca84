"""FFTs on a CPU: a task takes a block of rows through every stage, in its own cache.

The rows lie side by side in vectors, so no stage shuffles.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.vectors import padded_row, tile_side
from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Fourier, Load, only, reachable, stride, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Transform
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_FEWEST_SHARED_POINTS = 4096


class RowTransform(NamedTuple):
    nest: Nest
    fold: Fourier
    rows: Index
    target: VectorTarget


@record
class TransformSchedule:
    across: Index
    """The axes that a block's rows are taken from."""
    rows: int
    is_parallel: bool


def match(nest: Nest, target: Target) -> RowTransform | None:
    for fold in only(Fourier, nest.values):
        if isinstance(target, VectorTarget):
            return RowTransform(
                nest, fold, tuple(x for x in nest.grid if x not in fold.axes), target
            )
    return None


def schedules(r: RowTransform) -> Iterator[TransformSchedule]:
    width, offset = tile_side(r.fold.args[0].dtype), r.nest.stores[0].offset
    long = [axis for axis in r.rows if axis.extent >= width]

    def rank(axis: Value) -> tuple[bool, int]:
        """Rows that are neighbours in memory need no transposing, which is worth wasted lanes."""
        step = stride(offset, axis) or 0
        return -axis.extent % width > axis.extent / (2 if 0 < step <= 2 else 4), step

    long.sort(key=rank)
    is_parallel = volume(r.nest.grid) >= _FEWEST_SHARED_POINTS
    yield TransformSchedule(tuple(long[:1]) or r.rows, width, is_parallel)


def _runs_along_rows(offsets: Sequence[Value], row: Value, lane: Value) -> bool:
    near = (-2, -1, 1, 2)
    return any(stride(x, row) in near and stride(x, lane) not in (0, *near) for x in offsets)


def build(r: RowTransform, schedule: TransformSchedule, p: ProgramBuilder) -> None:
    (row,), (*parts, root), width = r.fold.axes, r.fold.args, schedule.rows
    b, dtype, count = builder_of(row), root.dtype, volume(schedule.across)
    block, lane = b.new_axis(ceil_div(count, width)), b.new_axis(width)
    extents = [axis.extent for axis in schedule.across]
    places = unflatten_index(b.cap(block * width, count - width) + lane, extents)
    positions = dict(zip(schedule.across, places, strict=True))

    # What is contiguous along a row passes through `spare` as rows, and is transposed there.
    pitch = padded_row(row.extent, dtype.itemsize)
    data, spare = p.local(dtype, 2 * width * row.extent), p.local(dtype, 2 * width * pitch)
    as_lanes = [b.load(data, dtype, (row * 2 + n) * width + lane) for n in (0, 1)]
    as_rows = [b.load(spare, dtype, (lane + n * width) * pitch + row) for n in (0, 1)]

    def copy(sources: Sequence[Value], places: Sequence[Value]) -> None:
        pairs = zip(sources, only(Load, places), strict=True)
        stores = [Store(place.buffer, place.offset, (x,)) for x, place in pairs]
        add_nest(p, Nest((row, lane), stores), r.target)

    inputs, outputs = substitute(parts, positions), as_lanes
    tasks = (*(axis for axis in r.rows if axis not in positions), block)
    with p.parallel(tasks) if schedule.is_parallel else p.loops(tasks):
        if _runs_along_rows([x.offset for x in only(Load, reachable(inputs))], row, lane):
            copy(inputs, as_rows)
            inputs = as_rows
        copy(inputs, as_lanes)
        assert isinstance(root, Load)
        p.add(Transform(data, spare, root.buffer, width))
        if _runs_along_rows(substitute([r.nest.stores[0].offset], positions), row, lane):
            copy(as_lanes, as_rows)
            outputs = as_rows
        results = {b.result(r.fold, n, dtype): x for n, x in enumerate(outputs)}
        stores = substitute_nest(r.nest, positions | results).stores
        add_nest(p, Nest((row, lane), stores), r.target)
