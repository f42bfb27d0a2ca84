"""FFTs on a CPU: a task takes whole rows through every stage, in its own cache.

Vectors hold one point of several transforms, so no stage shuffles. Those are a block of rows. If so
many rows would not fit in the first-level cache, they are the columns of one row, which is seen as
a matrix (the four-step method).
"""

import math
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
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ops.fourier import rotated
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_FEWEST_SHARED_POINTS = 4096
_ROWS_FOR_TWIDDLES = 16  # A task looks up its own, which takes as long as a row or two.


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


@record
class FourStepSchedule:
    height: int
    """Of the matrix that a row is seen as."""
    rows_per_task: int


def match(nest: Nest, target: Target) -> RowTransform | None:
    for fold in only(Fourier, nest.values):
        if isinstance(target, VectorTarget):
            rows = tuple(x for x in nest.grid if x not in fold.axes)
            return RowTransform(nest, fold, rows, target)
    return None


def _runs_along_rows(offsets: Sequence[Value], row: Value, lane: Value | None = None) -> bool:
    near = (-2, -1, 1, 2)
    along = (x for x in offsets if stride(x, row) in near)
    return any(not lane or stride(x, lane) not in (0, *near) for x in along)


def _offsets_in(values: Sequence[Value]) -> list[Value]:
    return [x.offset for x in only(Load, reachable(values))]


def _four_steps(r: RowTransform) -> Iterator[FourStepSchedule]:
    """For rows that are contiguous on both sides, and fold into whole vectors both ways."""
    (row,), (*parts, root), count = r.fold.axes, r.fold.args, volume(r.rows)
    width, length = tile_side(root.dtype), row.extent
    sides = _offsets_in(parts), [r.nest.stores[0].offset]
    if 4 * width * length * root.dtype.itemsize <= r.target.l1_bytes:
        return
    if length % width**2 == 0 and all(_runs_along_rows(each, row) for each in sides):
        squares = length // width**2
        height = width * max(n for n in range(1, math.isqrt(squares) + 1) if not squares % n)
        tasks = max(min(count // _ROWS_FOR_TWIDDLES, 4 * r.target.threads), min(count, 2))
        yield FourStepSchedule(height, ceil_div(count, tasks))


def schedules(r: RowTransform) -> Iterator[TransformSchedule | FourStepSchedule]:
    yield from _four_steps(r)
    width, offset = tile_side(r.fold.args[0].dtype), r.nest.stores[0].offset
    long = [axis for axis in r.rows if axis.extent >= width]

    def rank(axis: Value) -> tuple[bool, int]:
        """Rows that are neighbours in memory need no transposing, which is worth wasted lanes."""
        step = stride(offset, axis) or 0
        return -axis.extent % width > axis.extent / (2 if 0 < step <= 2 else 4), step

    long.sort(key=rank)
    is_parallel = volume(r.nest.grid) >= _FEWEST_SHARED_POINTS
    yield TransformSchedule(tuple(long[:1]) or r.rows, width, is_parallel)


class _Task:
    """Complex numbers are pairs of values: the real and the imaginary part."""

    def __init__(self, r: RowTransform, p: ProgramBuilder) -> None:
        (self.row,), (*self.parts, root) = r.fold.axes, r.fold.args
        assert isinstance(root, Load)
        self.r, self.p, self.b = r, p, builder_of(root)
        self.dtype, self.roots = root.dtype, root.buffer
        self.lane = self.b.new_axis(tile_side(root.dtype))

    def pair(self, buffer: int, offset: Value, apart: int) -> list[Value]:
        return [self.b.load(buffer, self.dtype, offset + n * apart) for n in (0, 1)]

    def in_lanes(self, point: Value) -> tuple[int, list[Value]]:
        """A buffer that a `Transform` along `point` takes, and its element."""
        width = self.lane.extent
        data = self.p.local(self.dtype, 2 * width * point.extent)
        return data, self.pair(data, point * (2 * width) + self.lane, width)

    def copy(self, grid: Index, sources: Sequence[Value], places: Sequence[Value]) -> None:
        pairs = zip(sources, only(Load, places), strict=True)
        stores = [Store(place.buffer, place.offset, (x,)) for x, place in pairs]
        add_nest(self.p, Nest(grid, stores), self.r.target)

    def finish(self, grid: Index, positions: dict[Value, Value], outputs: Sequence[Value]) -> None:
        results = {self.b.result(self.r.fold, n, self.dtype): x for n, x in enumerate(outputs)}
        stores = substitute_nest(self.r.nest, positions | results).stores
        add_nest(self.p, Nest(grid, stores), self.r.target)

    def roots_for(self, point: Value) -> int:
        """A buffer of those that a shorter transform needs."""
        own, step = self.p.local(self.dtype, 2 * point.extent), self.row.extent // point.extent
        self.copy(
            (point,), self.pair(self.roots, point * (2 * step), 1), self.pair(own, point * 2, 1)
        )
        return own


def _in_blocks(t: _Task, schedule: TransformSchedule) -> None:
    r, p, b, row, lane, width = t.r, t.p, t.b, t.row, t.lane, schedule.rows
    count = volume(schedule.across)
    block, extents = b.new_axis(ceil_div(count, width)), [axis.extent for axis in schedule.across]
    places = unflatten_index(b.cap(block * width, count - width) + lane, extents)
    positions = dict(zip(schedule.across, places, strict=True))

    # What is contiguous along a row passes through `spare` as rows, and is transposed there.
    (data, as_lanes), pitch = t.in_lanes(row), padded_row(row.extent, t.dtype.itemsize)
    spare = p.local(t.dtype, 2 * width * pitch)
    as_rows, grid = t.pair(spare, lane * pitch + row, width * pitch), (row, lane)
    inputs, outputs = substitute(t.parts, positions), as_lanes
    tasks = (*(axis for axis in r.rows if axis not in positions), block)
    with p.parallel(tasks) if schedule.is_parallel else p.loops(tasks):
        if _runs_along_rows(_offsets_in(inputs), row, lane):
            t.copy(grid, inputs, as_rows)
            inputs = as_rows
        t.copy(grid, inputs, as_lanes)
        p.add(Transform(data, spare, t.roots, width))
        if _runs_along_rows(substitute([r.nest.stores[0].offset], positions), row, lane):
            t.copy(grid, as_lanes, as_rows)
            outputs = as_rows
        t.finish(grid, positions, outputs)


def _in_four_steps(t: _Task, schedule: FourStepSchedule) -> None:
    """Transforms down the matrix's columns, twiddles, transposes, and transforms down again."""
    r, p, b, lane, size = t.r, t.p, t.b, t.lane, schedule.rows_per_task
    count, height, width = volume(r.rows), schedule.height, lane.extent
    task, turn = b.new_axis(ceil_div(count, size)), b.new_axis(size)
    places = unflatten_index(b.cap(task * size + turn, count - 1), [x.extent for x in r.rows])
    positions = dict(zip(r.rows, places, strict=True))
    i, j = b.new_axis(height), b.new_axis(t.row.extent // height)
    columns, rows = b.new_axis(j.extent // width), b.new_axis(height // width)
    column, row = columns * width + lane, rows * width + lane
    (first, down), (second, along) = t.in_lanes(i), t.in_lanes(j)
    pitch = padded_row(j.extent, t.dtype.itemsize)
    spare, matrix, turns = (
        p.local(t.dtype, 2 * n) for n in (width * j.extent, *[height * pitch] * 2)
    )

    def element(buffer: int, row: Value, column: Value) -> list[Value]:
        return t.pair(buffer, row * pitch + column, height * pitch)

    with p.parallel((task,)):
        short, long = t.roots_for(i), t.roots_for(j)
        product = b.to_index(i.to(S32) * j.to(S32), 0, i.high * j.high)
        t.copy((i, j), t.pair(t.roots, product * 2, 1), element(turns, i, j))
        with p.loops((turn,), stop=b.cap(count - task * size, size)):
            with p.loops((columns,)):
                t.copy(
                    (i, lane), substitute(t.parts, positions | {t.row: i * j.extent + column}), down
                )
                p.add(Transform(first, spare, short, width))
                turned = rotated(b.complex(*down), b.complex(*element(turns, i, column)))
                t.copy((i, lane), turned.args, element(matrix, i, column))
            with p.loops((rows,)):
                t.copy((j, lane), element(matrix, row, j), along)
                p.add(Transform(second, spare, long, width))
                t.finish((j, lane), positions | {t.row: j * height + row}, along)


def build(
    r: RowTransform, schedule: TransformSchedule | FourStepSchedule, p: ProgramBuilder
) -> None:
    if isinstance(schedule, FourStepSchedule):
        _in_four_steps(_Task(r, p), schedule)
    else:
        _in_blocks(_Task(r, p), schedule)
