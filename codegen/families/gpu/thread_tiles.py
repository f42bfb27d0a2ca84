"""Any nest, on a GPU: each block of threads takes one tile of the grid."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.atomics import atomic_update
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import (
    Argsort,
    Load,
    Reduce,
    mask_of,
    only,
    stride,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Block, tensor_size
from jax_kiln.codegen.schedule.recipes import Recipe
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div, power_of_two_above
from jax_kiln.support.records import record

_ELEMENTS_PER_TILE = 1024  # Eight for each of 128 threads: two 128-bit loads of f32.
_ELEMENTS_IN_FLIGHT = 8192  # That one multiprocessor must be loading, to keep memory busy.
LONGEST_RESIDENT_ROW = 16384
_LONGEST_SEQUENTIAL_FOLD = 16
_MOST_TILE_DIMENSIONS = 3
_COALESCED = 32
_LARGEST_TILE_OF_ROWS = 32 << 10  # Bytes, of a sort's keys.
_REGISTERS = 64 << 10  # Of 32 bits, which a block's threads share.


class Tiles(NamedTuple):
    nest: Nest
    target: TileTarget


@record
class TileSchedule:
    recipe: Recipe
    warps: int


def _block_size(extent: int, room: int) -> int:
    """Tiles are powers of two. A smaller one is better than one that is mostly masked off."""
    size = min(power_of_two_above(extent), max(room, 1))
    while size > _COALESCED and -extent % size > extent / 4:
        size //= 2
    return size


def contiguous(axes: Iterable[Value], offsets: Sequence[Value]) -> list[Value]:
    """Those of `axes` along which some access walks through memory, largest access first."""
    by_size = sorted(offsets, key=lambda offset: offset.low - offset.high)
    axes = list(axes)
    along = (axis for offset in by_size for axis in axes if stride(offset, axis) in (1, -1, 2))
    return list(dict.fromkeys(along))


class _Planner:
    def __init__(self, nest: Nest, target: TileTarget) -> None:
        self.nest, self.regions, self.target = nest, nest.regions, target
        self.sizes: dict[Value, int] = {}
        self.start = Recipe.of(nest).atomic() if atomic_update(nest) else Recipe.of(nest)
        self.looped = [] if self.start.is_atomic else list(nest.serial)
        loads = [load.offset for load in only(Load, nest.values)]
        self.offsets = [store.offset for store in nest.stores] + loads
        largest = max(only(Load, nest.values), key=lambda x: x.offset.high, default=None)
        self.line = 2 * _COALESCED if largest and largest.dtype.itemsize < 4 else _COALESCED
        """The elements along memory that are worth loading together."""
        self.free_axes = [axis for axis in nest.grid if axis not in self.looped]

    def _fold_block(self, fold: Reduce) -> tuple[Value, int, bool] | None:
        """The axis to tile, its block, and whether it is the contiguous one."""
        axes, outputs = fold.axes, self.regions.trips(fold.free)
        loads = self.regions.of_fold[fold].loads
        offsets = [load.offset for load in loads if load.free & mask_of(axes)]
        along = contiguous((*axes, *(a for a in self.free_axes if a.free & fold.free)), offsets)
        is_contiguous = not fold.free or (bool(along) and along[0] in axes and along[0].extent > 4)
        axis = along[0] if is_contiguous and along else max(axes, key=lambda each: each.extent)
        if fold.is_ordered or axis.extent <= 4:
            return None
        if is_contiguous:
            if axis in self.nest.grid and axis.extent <= LONGEST_RESIDENT_ROW:
                return axis, power_of_two_above(axis.extent), True
            # Reductions that share a loop hold all their totals at once.
            copies = power_of_two_above(ceil_div(len(self.regions.siblings[fold]), 8))
            return axis, _block_size(axis.extent, max(2048 // copies, _COALESCED)), True
        has_enough_outputs = outputs >= _ELEMENTS_IN_FLIGHT * self.target.multiprocessors
        if volume(axes) <= _LONGEST_SEQUENTIAL_FOLD or has_enough_outputs:
            return None
        return axis, _block_size(axis.extent, 2 * _ELEMENTS_PER_TILE // self.line), False

    def _fill(self, room: int) -> None:
        """Gives the tile about `room` more elements, along the axes that coalesce first."""
        candidates = [axis for axis in self.free_axes if axis not in (*self.sizes, *self.looped)]
        coalescing = contiguous(candidates, self.offsets)[:2]
        if len(coalescing) == 2 and room >= 256:  # A transpose: both directions need long runs.
            side = self.line if room >= _ELEMENTS_PER_TILE else _COALESCED
            room = max(room, side**2)
            self.sizes[coalescing[1]] = _block_size(coalescing[1].extent, side)
            room //= self.sizes[coalescing[1]]
        for axis in dict.fromkeys([*coalescing, *reversed(candidates)]):
            if room > 1 and axis not in self.sizes and len(self.sizes) < _MOST_TILE_DIMENSIONS:
                self.sizes[axis] = _block_size(axis.extent, room)
                room //= self.sizes[axis]

    def _most_warps(self) -> int:
        """Every thread keeps the result of every reduction, and needs as much again to work."""
        inits = (x for fold in only(Reduce, self.nest.values) for x in fold.inits)
        kept = sum(ceil_div(x.dtype.itemsize, 4) for x in inits)
        # With eight warps, a thread already has all the registers that it can name.
        return 16 if 2 * kept <= _REGISTERS // (16 * 32) else 8

    def plan(self, scale: float) -> TileSchedule:
        """The tile has `scale` times the usual number of elements."""
        regions, grid = self.regions, self.nest.grid
        folds = {fold: chosen for fold in regions.of_fold if (chosen := self._fold_block(fold))}
        # A reduction inside another's loop is a plain loop.
        for region in regions.of_fold.values():
            for inner in region.folds:
                if inner.free & ~mask_of(grid):
                    folds.pop(inner, None)
        needs_columns = any(not is_contiguous for _, _, is_contiguous in folds.values())
        for axis, size, is_contiguous in folds.values():
            is_row = axis in self.free_axes and not mask_of(folds) & axis.free
            if is_contiguous and is_row:
                self.sizes[axis] = size  # The rows of a softmax: one block does all of each.
                self.looped.append(axis)
        for scan in regions.scans:
            (axis,) = scan.axes
            needs_columns = contiguous(grid, self.offsets)[:1] != [axis]
            self.sizes[axis] = _block_size(axis.extent, 32 if needs_columns else 2048)
            self.looped.append(axis)
        columns = self.line if needs_columns else 1
        for whole in only(Argsort, self.nest.values):
            (axis,), itemsize = whole.axes, max(whole.args[0].dtype.itemsize, 4)
            self.sizes[axis] = power_of_two_above(axis.extent)
            self.looped.append(axis)
            if contiguous(grid, self.offsets)[:1] not in ([], [axis]):
                columns = min(_LARGEST_TILE_OF_ROWS // itemsize // self.sizes[axis], _COALESCED)

        taken = max([1, *self.sizes.values(), *(size for _, size, _ in folds.values())])
        spread = volume(axis for axis in self.free_axes if axis not in self.looped)
        operations = sum(regions.main.operations.values())
        room = (_ELEMENTS_PER_TILE if operations < 100 else _ELEMENTS_PER_TILE // 2) // taken
        room = int(room * scale)
        # Small problems take smaller tiles, to reach more multiprocessors.
        share = power_of_two_above(max(spread // (2 * self.target.multiprocessors), 1))
        room = min(room, max(128 // taken, share))
        self._fill(max(room, columns))

        ordered = [axis for axis in grid if self.sizes.get(axis, 1) > 1]
        blocks = {axis: Block(axis, self.sizes[axis], n) for n, axis in enumerate(ordered)}
        rows = {axis: block for axis, block in blocks.items() if axis in self.looped}
        fold_blocks = {
            fold: rows.get(axis, Block(axis, size, len(blocks)))
            for fold, (axis, size, _) in folds.items()
        }
        extra = [block.size for block in fold_blocks.values() if block.dimension == len(blocks)]
        elements = max(extra, default=1) * math.prod(block.size for block in blocks.values())
        copies = ceil_div(max((len(regions.siblings[x]) for x in fold_blocks), default=1), 8)
        spans = {axis: self.sizes.get(axis, 1) for axis in grid if axis not in self.looped}
        recipe = self.start
        for block in blocks.values():
            recipe = recipe.tile(block)
        for fold, block in fold_blocks.items():
            recipe = recipe.tile_fold(fold, block)
        for axis, span in spans.items():
            recipe = recipe.parallelise(axis, span)
        # A block with a multiprocessor to itself has only its own warps to hide their waits.
        is_alone = math.prod(x.parts for x in recipe.tiling.shares) <= self.target.multiprocessors
        warps = max(elements * copies // (128 if is_alone else 512), 4)
        warps = power_of_two_above(min(warps, max(elements // 32, 1), self._most_warps()))
        return TileSchedule(recipe, warps)


def match(nest: Nest, target: Target) -> Tiles | None:
    return Tiles(nest, target) if isinstance(target, TileTarget) else None


def schedules(tiles: Tiles) -> Iterator[TileSchedule]:
    for scale in (1, 2, 0.5, 4):
        yield _Planner(*tiles).plan(scale)


def build(tiles: Tiles, schedule: TileSchedule, p: ProgramBuilder) -> None:
    p.program.warps = schedule.warps
    p.add(schedule.recipe.statement)


def add_nest(p: ProgramBuilder, nest: Nest, rows: Block) -> None:
    """For another family: a nest that is one tile. Any axis but `rows` is its second dimension."""

    def whole(axis: Value) -> Block:
        return rows if axis is rows.axis else Block(axis, tensor_size(axis.extent), 1)

    recipe = functools.reduce(Recipe.tile, map(whole, nest.grid), Recipe.of(nest))
    for fold in (x for x in nest.regions.of_fold if not x.is_ordered):
        block = whole(fold.axes[-1])
        recipe = recipe.tile_fold(fold, block._replace(size=min(block.size, _ELEMENTS_PER_TILE)))
    p.add(recipe.statement)
