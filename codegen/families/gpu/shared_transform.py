"""FFTs on a GPU. A block takes a few rows through all of Stockham's stages in shared memory."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.expansions.fft import MOST_TILE_BYTES
from jax_kiln.codegen.families.gpu.thread_tiles import contiguous
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Fourier, Load, only, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.schedule.thread_blocks import (
    BlockWriter,
    Side,
    in_block,
    spread,
    stores_in_block,
)
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.ops.fourier import butterfly, radices_of, rotated
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div, power_of_two_above
from jax_kiln.support.records import record

_BANKS = 16  # Of 8 bytes.
_SECTOR_BYTES = 32


class Transforms(NamedTuple):
    nest: Nest
    fold: Fourier
    others: Index
    is_along_memory: bool
    target: TileTarget


@record
class SharedTransformSchedule:
    rows: int
    radix: int
    """The largest. A thread holds so many points."""


def match(nest: Nest, target: Target) -> Transforms | None:
    folds = only(Fourier, nest.values)
    if not folds or not isinstance(target, TileTarget):
        return None
    (fold,), offsets = folds, [store.offset for store in nest.stores]
    others = tuple(axis for axis in nest.grid if axis not in fold.axes)
    is_along_memory = contiguous(nest.grid, offsets)[:1] in ([], [*fold.axes])
    return Transforms(nest, fold, others, is_along_memory, target)


def schedules(t: Transforms) -> Iterator[SharedTransformSchedule]:
    """Rows along memory go in small blocks, several of which share a multiprocessor."""
    length, itemsize = t.fold.axes[0].extent, 2 * t.fold.args[0].dtype.itemsize
    most = max(MOST_TILE_BYTES // (power_of_two_above(length) * itemsize), 1)
    fewest = 1 if t.is_along_memory else min(_SECTOR_BYTES // itemsize, most)
    enough = power_of_two_above(ceil_div(volume(t.others), 2 * t.target.multiprocessors))
    counts = (most // 2, most) if t.is_along_memory else (most, most // 2)
    for radix in (16, 8) if itemsize <= 8 and enough >= most else (8, 4):
        for rows in dict.fromkeys(max(min(count, enough), fewest) for count in counts):
            yield SharedTransformSchedule(rows, radix)


class _Task(BlockWriter):
    def __init__(self, fold: Fourier, rows: int, p: ProgramBuilder) -> None:
        super().__init__(p)
        self.b, self.rows, self.length = builder_of(fold), rows, fold.axes[0].extent
        self.dtype, self.roots = fold.args[0].dtype, only(Load, fold.args[2:])[0].buffer
        # The gap lets a warp that reads a few columns of many rows meet each bank once.
        self.pitch = self.length + self.length // _BANKS + max(_BANKS // rows, 1)
        self.points = p.shared(self.dtype, 2 * rows * self.pitch)

    def _number(self, buffer: int, index: Value) -> Value:
        return self.b.complex(*(self.b.load(buffer, self.dtype, index * 2 + n) for n in (0, 1)))

    def _place(self, row: Value, position: Value) -> Value:
        return row * self.pitch + spread(position, _BANKS)

    def get(self, row: Value, position: Value) -> Value:
        return self._number(self.points, self._place(row, position))

    def put(self, row: Value, position: Value, parts: Index) -> Store:
        return Store(self.points, self._place(row, position) * 2, parts)

    def stage(self, radix: int, span: int) -> None:
        """Joins transforms of `span` points, `radix` at a time. A thread has one butterfly."""
        width = self.length // radix
        thread = self.b.new_axis(self.rows * width)
        row, j = thread // width, thread % width
        points = [self.get(row, j + q * width) for q in range(radix)]
        for q in range(1, radix if span > 1 else 1):
            points[q] = rotated(points[q], self._number(self.roots, j % span * (q * width // span)))
        parts = self.keep([part for z in butterfly(points) for part in z.args], thread)
        self.wait()
        first = j // span * (span * radix) + j % span
        results = (
            self.put(row, first + q * span, (*parts[2 * q : 2 * q + 2],)) for q in range(radix)
        )
        self.store(results, thread)
        self.wait()


def build(t: Transforms, s: SharedTransformSchedule, p: ProgramBuilder) -> None:
    (position,), b, task = t.fold.axes, builder_of(t.fold), _Task(t.fold, s.rows, p)
    number = b.new_axis(ceil_div(volume(t.others), s.rows))
    side = Side.of(t.others, number, s.rows)
    row = side.within
    axes = (row, position) if t.is_along_memory else (position, row)
    p.program.warps = min(power_of_two_above(ceil_div(s.rows * position.extent, 32 * s.radix)), 16)
    with p.parallel((number,)):
        task.store([task.put(row, position, (*in_block(t.fold.args[:2], side),))], *axes)
        task.wait()
        span = 1
        for radix in radices_of(position.extent, [s.radix]) or ():
            task.stage(radix, span)
            span *= radix
        parts = enumerate(task.get(row, position).args)
        results: dict[Value, Value] = {b.result(t.fold, n, task.dtype): x for n, x in parts}
        task.store(stores_in_block(t.nest, results, side), *axes)
