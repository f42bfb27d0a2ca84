"""Recipes: a nest's schedule, as steps that each check that they keep its meaning.

The steps that rewrite the nest come first. The others fill in the tiling that a back end follows.
No step hoists, since each value is always computed in the outermost loop that it can live in.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax_kiln.codegen.cost.vectors import tile_side, transposable
from jax_kiln.codegen.kernel import unrolling
from jax_kiln.codegen.kernel.accumulators import with_several_totals
from jax_kiln.codegen.kernel.atomics import atomic_update
from jax_kiln.codegen.kernel.interleaving import as_runs
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, replace_axes
from jax_kiln.codegen.kernel.values import Reduce, mask_of
from jax_kiln.codegen.loops.ir import Block, Compute, ParallelSplit, Tiling
from jax_kiln.codegen.loops.partial_sums import is_float_sum
from jax_kiln.codegen.schedule.dependences import carried_axes, scanned_axes
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.errors import Internal
from jax_kiln.support.integers import ceil_div


class IllegalStep(Internal):
    """A step would change what its nest computes, or no back end could follow it."""


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise IllegalStep(f"A kernel's schedule breaks the rule that {rule}.")


class Recipe(NamedTuple):
    """A nest and its tiling, after some steps. Each step returns a new recipe."""

    nest: Nest
    tiling: Tiling
    steps: tuple[tuple[object, ...], ...] = ()
    """Each is a name and its arguments."""
    vector: Block | None = None
    """On a CPU, the grid's axis that runs along the lanes."""
    is_atomic: bool = False

    @staticmethod
    def of(nest: Nest) -> "Recipe":
        """Scalar loops in one task. They have the grid's order, but a scan's is the innermost."""
        return Recipe(nest, Tiling(tuple(sorted(nest.grid, key=scanned_axes(nest).__contains__))))

    def __repr__(self) -> str:
        calls = (f"{name}({', '.join(map(repr, args))})" for name, *args in self.steps)
        return " ".join(dict.fromkeys(calls)) or "in_order()"

    @property
    def statement(self) -> Compute:
        return Compute(self.nest, self.tiling)

    @property
    def _colliding(self) -> Index:
        return () if self.is_atomic else self.nest.serial

    def _rewritten(self, nest: Nest, *step: object) -> "Recipe":
        is_plain = self.tiling == Recipe.of(self.nest).tiling
        _require(is_plain, "a nest is rewritten before it is tiled")
        return Recipe.of(nest)._replace(steps=(*self.steps, step))

    def _tiled(self, *step: object, **changes: Any) -> "Recipe":
        tiling = Tiling(**vars(self.tiling) | changes)
        return Recipe(self.nest, tiling, (*self.steps, step), self.vector, self.is_atomic)

    # Steps that rewrite the nest

    def unroll(self, kept: Collection[Value]) -> "Recipe":
        """Writes out each step of all axes but the `kept` ones."""
        _require(set(carried_axes(self.nest)) <= set(kept), "points that take turns stay in a loop")
        _require(not scanned_axes(self.nest), "a scan is not unrolled")
        (nest,) = unrolling.unroll(self.nest, kept) or [self.nest]
        gone = (axis for axis in self.nest.regions.axes if axis not in nest.regions.axes)
        return self._rewritten(nest, "unroll", *gone)

    def join_stores(self) -> "Recipe":
        """Makes one store of those that fill a short row between them, if there are any."""
        nest = as_runs(self.nest)
        return self if nest is self.nest else self._rewritten(nest, "join_stores")

    def split(self, axis: Value, size: int) -> "Recipe":
        """Cuts `axis` into blocks, and the `size` steps of each. The last block steps back."""
        nest, b = self.nest, builder_of(axis)
        is_folded = any(axis in fold.axes for fold in nest.regions.of_fold)
        _require(axis not in carried_axes(nest) and not is_folded, "a split axis is independent")
        _require(axis in nest.grid and 1 < size <= axis.extent, "a block fits in its axis")
        block, row = b.new_axis(ceil_div(axis.extent, size)), b.new_axis(size)
        position = b.cap(block * size, axis.extent - size) + row
        cut = replace_axes(nest, {axis: (position, (block, row))})
        if nest.may_be_in_place and axis.extent % size:
            is_new = b.within(position - block * size, size)
            stores = [s._replace(mask=s.mask & is_new if s.mask else is_new) for s in cut.stores]
            cut = dataclasses.replace(cut, stores=stores)
        return self._rewritten(cut, "split", axis, size)

    def split_sums(self, sums: Collection[Reduce], count: int) -> "Recipe":
        """Gives each of `sums` several running totals."""
        for x in sums:
            _require(is_float_sum(x) and not x.is_ordered, "only a sum in any order is split")
            _require(len(x.axes) == 1 and x.axes[0].extent >= 2 * count, "each total has terms")
            region = self.nest.regions.of_fold[self.nest.regions.siblings[x][0]]
            _require(not region.folds, "a split sum uses no other reduction")
        return self._rewritten(with_several_totals(self.nest, sums, count), "split_sums", count)

    # Steps for any target

    def reorder(self, order: Index) -> "Recipe":
        """Nests the grid's loops in this order, outermost first."""
        nest, scanned = self.nest, scanned_axes(self.nest)
        _require(len(order) == len(nest.grid) and set(order) == set(nest.grid), "no loop is lost")
        in_turn = tuple(axis for axis in order if axis in nest.serial)
        _require(in_turn == nest.serial, "points that take turns keep their order")
        _require(not scanned or order[-1] in scanned, "a scan's loop is the innermost")
        _require(not self.tiling.transposed + self.tiling.fissions, "staged loops stay in place")
        return self if order == self.tiling.order else self._tiled("reorder", *order, order=order)

    def parallelise(self, axis: Value, span: int) -> "Recipe":
        """Gives each task `span` steps of `axis`. A partial vector stays with its neighbour."""
        is_free = axis not in self._colliding and axis not in scanned_axes(self.nest)
        _require(axis in self.nest.grid and is_free, "tasks are independent")
        _require(all(axis is not x.axis for x in self.tiling.shares), "an axis is shared once")
        width = self.vector.size if self.vector and self.vector.axis is axis else 1
        _require(span % width == 0, "a task has whole vectors")
        share = ParallelSplit(axis, ceil_div(axis.extent - axis.extent % width, span), span)
        return self._tiled("parallelise", axis, span, shares=(*self.tiling.shares, share))

    def _in_blocks(self, name: str, fold: Reduce, block: Block) -> "Recipe":
        _require(block.axis in fold.axes and not fold.is_ordered, "lanes may share the terms")
        blocks = (*self.tiling.fold_blocks, (fold, block))
        return self._tiled(name, block.axis, block.size, fold_blocks=blocks)

    # Steps for a CPU

    def vectorise(self, axis: Value, width: int) -> "Recipe":
        """Does `width` steps of `axis` at once, in as many machine vectors as that takes."""
        _require(axis in self.nest.grid and axis not in self.nest.serial, "lanes are independent")
        _require(not self.tiling.blocks + self.tiling.shares, "one axis has lanes, before tasks")
        is_whole = width == axis.extent and axis not in scanned_axes(self.nest)
        _require(is_whole or (width.bit_count() == 1 and width <= axis.extent), "a vector fits")
        block = Block(axis, width)
        return self._tiled("vectorise", axis, width, blocks=(block,))._replace(vector=block)

    def vectorise_fold(self, fold: Reduce, axis: Value, width: int) -> "Recipe":
        """Gives a reduction lanes along its own `axis`, for where it has none from the grid."""
        _require(width.bit_count() == 1 and width <= axis.extent, "a vector fits")
        return self._in_blocks("vectorise_fold", fold, Block(axis, width))

    def reduce_by_lane(self, fold: Reduce) -> "Recipe":
        """Takes a vector's rows in turn, each with the reduction's own lanes."""
        regions, vector = self.nest.regions, self.vector
        _require(fold in dict(self.tiling.fold_blocks), "the reduction has lanes of its own")
        has_rows = vector and vector.size.bit_count() == 1 and fold.free & vector.axis.free
        _require(has_rows and not carried_axes(self.nest), "the lanes are independent rows")
        starts = mask_of(x for each in regions.siblings[fold] for x in each.inits)
        is_alone = fold in regions.outermost and not regions.nested(fold)
        _require(is_alone and not starts and not self.tiling.staged, "a row needs only its terms")
        return self._tiled("reduce_by_lane", *fold.axes, by_lane=(*self.tiling.by_lane, fold))

    def stage(self, value: Value, row: Value) -> "Recipe":
        """Keeps `value` from the first pass along `row`, for the later ones."""
        passes = (x for fold, x in self.nest.regions.of_fold.items() if fold.axes == (row,))
        is_in_a_pass = any(value in region.values for region in passes)
        _require(is_in_a_pass and value.free & row.free, "a pass computes what is staged")
        _require(value.dtype.is_float and not self.tiling.by_lane, "a row of floats is staged")
        return self._tiled("stage", row, staged=(*self.tiling.staged, (value, row)))

    def transpose(self, row: Value) -> "Recipe":
        """Takes the loads that are contiguous along `row` through transposed squares."""
        nest, vector = self.nest, self.vector
        is_square = vector and self.tiling.order[-2:] == (vector.axis, row)
        _require(is_square and not nest.regions.of_fold, "a square's loops are the innermost")
        _require(not carried_axes(nest), "a square is loaded at once")
        assert vector
        loads = (x for x in nest.regions.main.loads if transposable(x, row, vector.axis))
        squares = tuple((x, row) for x in loads if tile_side(x.dtype) == vector.size == row.extent)
        return self._tiled("transpose", row, transposed=squares)

    def fission(self, stages: Sequence[tuple[Value, ...]]) -> "Recipe":
        """Runs a loop for each stage over a strip of vectors, keeping what later ones need."""
        nest, vector = self.nest, self.vector
        _require(vector and self.tiling.order[-1] is vector.axis, "the strips are the innermost")
        _require(not nest.regions.of_fold and not carried_axes(nest), "a strip is loaded at once")
        return self._tiled("fission", len(stages) + 1, fissions=tuple(stages))

    # Steps for a GPU

    def atomic(self) -> "Recipe":
        """Lets points that collide run at once."""
        _require(atomic_update(self.nest), "the updates give the same result in any order")
        return self._tiled("atomic")._replace(is_atomic=True)

    def tile(self, block: Block) -> "Recipe":
        """Makes a block of an axis one dimension of the tile. What hangs over is masked."""
        _require(block.axis not in self._colliding, "lanes are independent")
        return self._tiled("tile", block.axis, block.size, blocks=(*self.tiling.blocks, block))

    def tile_fold(self, fold: Reduce, block: Block) -> "Recipe":
        """Gives a reduction a dimension of the tile, along one of its own axes."""
        return self._in_blocks("tile_fold", fold, block)


def in_one_tile(nest: Nest, blocks: Mapping[Value, Block]) -> Compute:
    """For a GPU: all of the grid at once, with each reduction along one of these axes."""
    recipe = Recipe.of(nest).atomic() if nest.serial else Recipe.of(nest)
    for axis in nest.grid:
        recipe = recipe.tile(blocks[axis])
    for fold in nest.regions.of_fold:
        if len(fold.axes) == 1 and fold.axes[0] in blocks and not fold.is_ordered:
            recipe = recipe.tile_fold(fold, blocks[fold.axes[0]])
    return recipe.statement
