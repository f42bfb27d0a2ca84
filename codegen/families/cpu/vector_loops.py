"""Any nest, on a CPU: loops with vectors along one axis, cut into tasks along the outer ones."""

import functools
from collections.abc import Iterator, Sequence

from jax_kiln.codegen.cost.model import memory_seconds
from jax_kiln.codegen.cost.vectors import (
    VectorCosts,
    access_cost,
    is_contiguous,
    tile_side,
    transposable,
)
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.regions import Region, is_arithmetic
from jax_kiln.codegen.kernel.unrolling import unrolled_size
from jax_kiln.codegen.kernel.values import (
    Load,
    Primitive,
    Reduce,
    in_order,
    mask_of,
    only,
    stride,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Block
from jax_kiln.codegen.loops.partial_sums import is_float_sum
from jax_kiln.codegen.schedule.dependences import carried_axes
from jax_kiln.codegen.schedule.recipes import Recipe
from jax_kiln.codegen.schedule.tasks import tasks_for
from jax_kiln.codegen.target import CYCLES_PER_SECOND, Target, VectorTarget
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div, power_of_two_below, round_up

_USUAL_THREADS = 4  # The real number must not choose vectors, which could change a sum's order.
_LONG_RUN = 1 << 27  # Operations.
_LONGEST_STAGED_ROW = 8192
_LONGEST_SHORT_ROW = 7
_FEWEST_UNROLLED_POINTS = 1 << 13
_MOST_UNROLLED = 400  # Values.
_WORTH_UNROLLING = 1.5  # Times fewer instructions.
_WORK_FOR_A_GATHER = 60  # With fewer operations, a loop waits for its gathers and not for latency.
_SHORTEST_CHAIN = 3
_FEWEST_STREAMED, _SHORTEST_STREAM = 1 << 22, 2048
_LONGEST_REPEATED_FOLD = 256
_FEWEST_STAGED_POINTS = 1 << 12
_SHORTEST_CUT_CHAIN = 44  # Operations.
_MOST_REPEATED = 500  # Operations that may be written out for several vectors.
_FEWEST_SHARED = 2  # Operations.
_TOTALS = 4  # Additions that can be under way at once.
_LONGEST_OVERLAPPED_SUM = 16  # The processor starts on the next sum before a shorter one ends.
_FEWEST_SPLIT_TERMS = 4096
_WORTH_TRYING = 2  # Times the instructions of the best axis, for the autotuner.
_WORTH_STAGING = 10  # Operations that recomputing a value must take for storing it to be better.


class Loops(VectorCosts):
    """A nest after the first steps of its recipe, and what follows from the axis of its vectors."""

    def __init__(self, recipe: Recipe, target: VectorTarget, whole: Value | None = None) -> None:
        super().__init__(recipe.nest, target, whole)
        self.recipe = recipe
        self.cost = functools.cache(self.instructions)
        self.stages = functools.cache(self._stages)

    def shared_cost(self, axis: Value | None) -> float:
        """Lanes that each scatter into an array of their own could have been threads."""
        nest = self.nest
        if not axis or not nest.serial or all(is_contiguous(x, axis) for x in nest.stores):
            return self.cost(axis)
        independent = volume([x for x in nest.grid if x not in nest.serial])
        blocks = max(independent // self.width(axis), 1)
        return self.cost(axis) * min(independent, _USUAL_THREADS) / min(blocks, _USUAL_THREADS)

    def _unrolled(self, axis: Value | None, region: Region, most: int) -> int:
        """Up to `most` machine vectors at once, which hides latency, if few lanes are wasted."""
        if axis is None:
            return 1
        operations = sum(n for free, n in region.operations.items() if free & axis.free)
        strided = sum(stride(load.offset, axis) not in (0, 1) for load in region.loads)
        # Each gather of a chain waits for the one before, and several chains can wait together.
        is_chained = strided >= _SHORTEST_CHAIN and _gather_depth(region, axis) >= _SHORTEST_CHAIN
        if not _WORK_FOR_A_GATHER * strided * (not is_chained) <= operations <= _MOST_REPEATED:
            most = 1
        # Twice the vectors take twice as long to compile, which only a long run pays back.
        is_cheap = operations <= 12 or self.regions.trips(-1) * operations >= _LONG_RUN
        base, extent = self.width(axis), axis.extent
        width = base * min(most, 8 if operations <= 2 else 4 if is_cheap else 2)
        while width > base and (width > min(extent, 128) or -extent % width > extent / 8):
            width //= 2
        return width

    def _accumulators(self, fold: Reduce) -> int:
        return sum(len(each.inits) for each in self.regions.siblings[fold])

    def _streams(self, folds: Sequence[Reduce], axis: Value) -> bool:
        """Whether one light sum goes down a huge matrix. Memory then likes the longest runs."""
        region = self.regions.of_fold[folds[0]]
        is_light = sum(map(self._accumulators, folds)) == 1 and not region.operations
        is_plain = all(not x.mask and stride(x.offset, axis) in (0, 1) for x in region.loads)
        is_huge = self.regions.trips(-1) >= _FEWEST_STREAMED and axis.extent >= _SHORTEST_STREAM
        return is_light and is_plain and is_huge

    def _stages(self, axis: Value | None) -> tuple[tuple[Value, ...], ...]:
        regions, nest = self.regions, self.nest
        if not axis or regions.of_fold or self.scans or nest.serial or self.tile_axis(axis):
            return ()
        is_long = regions.trips(-1) >= _FEWEST_STAGED_POINTS and axis.extent >= 8 * self.lanes
        is_deep = sum(regions.main.operations.values()) >= _SHORTEST_CUT_CHAIN
        if not is_long or not is_deep or self.order(axis)[-1] is not axis:
            return ()
        from jax_kiln.codegen.kernel.fission import stages_of

        return tuple(stages_of(nest, axis))

    def grid_width(self, axis: Value | None, tile_axis: Value | None) -> int:
        main, folds = self.regions.main, self.regions.of_fold
        if axis and tile_axis:
            return tile_side(next(x for x in main.loads if transposable(x, tile_axis, axis)).dtype)
        if axis is None or any(axis in scan.axes for scan in self.scans) or self.by_lane(axis):
            return self.width(axis)
        if self.stages(axis):
            is_light = (
                sum(main.operations.values()) <= _MOST_REPEATED
                and self.regions.trips(-1) >= 1 << 14
            )
            return self.width(axis) * (2 if is_light and axis.extent >= 16 * self.lanes else 1)
        if not all(is_contiguous(store, axis) for store in self.nest.stores):
            return self._unrolled(axis, main, 1)
        most = 2 if self.regions.trips(-1) >= 1 << 14 else 1
        is_deep = sum(main.operations.values()) >= 40
        carrying = [fold for fold in folds if fold.free & axis.free]
        if not carrying:
            return self._unrolled(axis, main, 4 if self.scans or (is_deep and most > 1) else most)
        if self._streams(carrying, axis):
            return self.width(axis) * self.target.registers // 2
        room = max(1, 4 * most // sum(map(self._accumulators, carrying)))
        most = 2 if is_deep else power_of_two_below(room)
        return min(self._unrolled(axis, folds[fold], most) for fold in carrying)

    def with_more_totals(self, axis: Value | None, width: int) -> "Loops":
        """Splits the light sums down columns whose block has too few vectors to hide latency."""
        regions = self.regions
        if axis is None or self.scans or self.by_lane(axis):
            return self
        sums = [
            fold
            for fold in regions.main.folds
            if fold.free & axis.free and len(fold.axes) == 1 and self._accumulators(fold) == 1
            if fold.axes[0].extent >= _LONGEST_OVERLAPPED_SUM and not fold.is_ordered
            if is_float_sum(fold) and not (region := regions.of_fold[fold]).folds
            if sum(region.operations.values()) <= 2
            if all(stride(x.offset, axis) in (0, 1) for x in region.loads)
        ]
        count = _TOTALS * self.width(axis) // width
        if not sums or count < 2 or regions.trips(-1) < _FEWEST_SPLIT_TERMS:
            return self
        return Loops(self.recipe.split_sums(sums, count), self.target)

    def fold_blocks(self) -> Iterator[tuple[Reduce, Block]]:
        for fold, region in self.regions.of_fold.items():
            is_long = self.regions.trips(mask_of(fold.axes)) >= 16 * self.lanes
            most = 4 if is_long and self._accumulators(fold) <= 2 else 1
            if axis := self.own_axis(fold)[1]:
                yield fold, Block(axis, self._unrolled(axis, region, most))

    def order(self, axis: Value | None) -> Index:
        nest, grid = self.nest, mask_of(self.nest.grid)
        # A scan's inputs are computed at the top of its loop, so that loop must be the innermost.
        if not self.scans and any(grid & ~fold.free for fold in self.regions.main.folds):
            return nest.grid  # Fusion put the rows first.
        last = [*([axis] if axis else []), *(scan.axes[0] for scan in self.scans)]
        others = [each for each in nest.grid if each not in nest.serial and each not in last]
        others.sort(key=lambda each: -abs(stride(nest.stores[0].offset, each) or 1 << 62))
        order = tuple(dict.fromkeys([*others, *nest.serial, *last]))
        if self.scans or nest.serial or self.tile_axis(axis):
            return order
        # Fusion priced the grid's own order, in which work moves out of the inner loops.
        repeated = self._work_in(order, axis) - self._work_in(nest.grid, axis)
        return nest.grid if repeated > self.cost(axis) / 2 else order

    def _work_in(self, order: Index, axis: Value | None) -> float:
        """Arithmetic instructions, if each is in the innermost loop that it depends on."""
        work = 0.0
        for free, count in self.regions.main.operations.items():
            depth = max((n + 1 for n, each in enumerate(order) if each.free & free), default=0)
            loops = order[:depth]
            work += count * volume(loops) / (self.width(axis) if axis in loops else 1)
        return work

    def staged(self, axis: Value | None = None, width: int = 1) -> list[tuple[Value, Value]]:
        """Costly values that several passes over a row need, each with that row's axis."""
        regions, staged = self.regions, {}
        for fold, region in regions.of_fold.items():
            row = fold.axes[-1]
            rows = width if axis and fold.free & axis.free else 1
            if len(fold.axes) > 1 or row.extent * rows > _LONGEST_STAGED_ROW:
                continue
            later = [each for other, each in regions.of_fold.items() if other.number > fold.number]
            for other in (regions.main, *later):
                users = [x for x in other.values - region.values if x.free & row.free]
                for value in {arg for user in users for arg in user.args} & region.values:
                    varies = value.dtype.is_float and value.free & row.free
                    if varies and _depth_in_row(value, row) >= _WORTH_STAGING:
                        staged[value] = row
        return sorted(staged.items(), key=lambda pair: pair[0].number)[-4:]

    def seconds(self, axis: Value | None) -> float:
        trips, stores = self.regions.trips, self.nest.stores
        written = sum(trips(x.offset.free) * x.values[0].dtype.itemsize for x in stores)
        return max(
            self.cost(axis) / CYCLES_PER_SECOND / 1.5, memory_seconds(self.target, written) / 2
        )

    def axes(self) -> list[Value | None]:
        """Those that are worth trying for the vectors, best first."""
        candidates = [axis for axis in reversed(self.nest.grid) if axis not in self.nest.serial]
        best, *others = sorted((*candidates, None), key=self.shared_cost)
        most = _WORTH_TRYING * self.shared_cost(best)
        return [best, *(x for x in others if x and self.shared_cost(x) <= most)]

    def tasks(self, axis: Value | None) -> int:
        return tasks_for(self.seconds(axis), self.target)

    def in_tasks(self, recipe: Recipe, wanted: int) -> Recipe:
        """Shares out the outermost loops, until there are about `wanted` tasks."""
        nest, (vectorised, lanes, _) = self.nest, recipe.vector or (None, 1, 0)
        whole = mask_of(carried_axes(nest))
        for fold in self.regions.main.folds:  # Tasks that shared a row would each reduce all of it.
            if fold.free or self.regions.trips(mask_of(fold.axes)) > _LONGEST_REPEATED_FOLD:
                whole |= mask_of(nest.grid) & ~fold.free
        for axis in recipe.tiling.order:
            if wanted < 2 or axis.free & whole:
                break
            width = lanes if axis is vectorised else 1
            chunk = ceil_div(axis.extent // width, wanted)
            recipe = recipe.parallelise(axis, chunk * width)
            is_last = chunk > 1 or axis is vectorised
            wanted = 1 if is_last else wanted // axis.extent
        return recipe


def _gather_depth(region: Region, axis: Value) -> int:
    """The longest chain of gathers in which each needs the result of the one before."""
    depths: dict[Value, int] = {}
    for x in sorted(region.values, key=in_order):
        is_gather = isinstance(x, Load) and stride(x.offset, axis) is None
        depths[x] = is_gather + max((depths.get(arg, 0) for arg in x.args), default=0)
    return max(depths.values())


def _depth_in_row(value: Value, row: Value) -> int:
    seen, pending = {value}, [value]
    while pending and len(seen) < 4 * _WORTH_STAGING:
        args = [arg for arg in pending.pop().args if arg.free & row.free and arg not in seen]
        pending += args
        seen.update(args)
    is_slow = any(x.opcode in ("div", "sqrt") for x in only(Primitive, seen))
    return sum(map(is_arithmetic, seen)) + _WORTH_STAGING * is_slow


def _try_unroll(loops: Loops, kept: Sequence[Value]) -> Loops:
    """Unrolls all axes but the `kept` ones, unless that needs too many scalar loads."""
    flat = Loops(loops.recipe.unroll(kept).join_stores(), loops.target)
    if not flat.nest.grid:
        return flat
    axis = min(reversed(flat.nest.grid), key=flat.cost)
    steps = (stride(load.offset, axis) for load in only(Load, flat.nest.values))
    size = sum(access_cost(step, flat.width(axis)) for step in steps)
    return flat if size <= 2 * _MOST_UNROLLED else loops


def _repeats_work(loops: Loops, short: Sequence[Value]) -> bool:
    """Whether a reduction runs for each step of a short axis, with work that they could share.

    A sum of forces over all pairs does, which needs each distance for all three components.
    """
    for fold, region in loops.regions.of_fold.items():
        steps, inner = mask_of(short) & mask_of(loops.nest.grid) & fold.free, mask_of(fold.axes)
        shared = (n for free, n in region.operations.items() if free & inner and steps & ~free)
        if inner & ~mask_of(short) and sum(shared) >= _FEWEST_SHARED:
            return True
    return False


def _without_short_axes(loops: Loops) -> Loops:
    """Where vectors run across short rows in memory, each of those is then read or written once."""
    nest = loops.nest
    short = [axis for axis in nest.regions.axes if axis.extent <= _LONGEST_SHORT_ROW]
    long = [axis for axis in nest.regions.axes if axis not in short]
    if not short or loops.scans or nest.regions.trips(-1) < _FEWEST_UNROLLED_POINTS:
        return loops
    if nest.serial:
        row = short[-1]
        if len(short) == 1 and row not in nest.serial and loops.width(row) == row.extent:
            if all(stride(store.offset, row) == 1 for store in nest.stores):
                return loops
        is_odd = all(x.extent % 2 and x not in nest.serial for x in short)
        is_inner = set(long[-len(nest.serial) :]) == set(nest.serial)
        is_small = is_inner and unrolled_size(nest, long) <= _MOST_UNROLLED
        return Loops(loops.recipe.unroll(long), loops.target) if is_odd and is_small else loops
    if _repeats_work(loops, short) and unrolled_size(nest, long) <= 3 * _MOST_UNROLLED:
        return _try_unroll(loops, long)
    axis = min(reversed(nest.grid), key=loops.cost, default=None)
    if axis is None or unrolled_size(nest, long) > _MOST_UNROLLED:
        return loops
    if axis in short:  # Two vectors overlap in such a row, unless its length is theirs.
        width = loops.width(axis)
        if axis.extent == width or not set(long) & set(nest.grid):
            return loops
        flat, overlap = _try_unroll(loops, long), 2 * width / axis.extent
        least = min(map(flat.cost, flat.nest.grid))
        return flat if _WORTH_UNROLLING * least < overlap * loops.cost(axis) else loops
    offsets = [*(x.offset for x in only(Load, nest.values)), *(x.offset for x in nest.stores)]
    strided = [x for x in offsets if stride(x, axis) not in (0, 1, None)]
    # A transpose gets its squares only in a nest without reductions.
    frees_squares = strided and not set(short) & set(nest.grid)
    is_wanted = frees_squares or mask_of(strided) & mask_of(short)
    return _try_unroll(loops, long) if is_wanted else loops


def _with_whole_rows(loops: Loops) -> Loops | None:
    """Each short row of the result is one vector, and the other short axes are written out."""
    nest, longest = loops.nest, max(loops.lanes - 1, _LONGEST_SHORT_ROW)
    rows = (x for x in nest.grid if all(stride(each.offset, x) == 1 for each in nest.stores))
    if not (row := next(rows, None)) or not 3 <= row.extent <= longest:
        return None
    kept = [axis for axis in nest.regions.axes if axis.extent > _LONGEST_SHORT_ROW or axis is row]
    if any(row in fold.axes for fold in nest.regions.of_fold):
        return None
    if unrolled_size(nest, kept) > _MOST_UNROLLED:
        return None
    return Loops(loops.recipe.unroll(kept), loops.target, row)


def match(nest: Nest, target: Target) -> Loops | None:
    """Whole rows suit a batch of tiny products, and rows that two vectors would overlap in."""
    if not isinstance(target, VectorTarget):
        return None
    usual = _without_short_axes(loops := Loops(Recipe.of(nest).join_stores(), target))
    if loops.scans or nest.serial or nest.regions.trips(-1) < _FEWEST_UNROLLED_POINTS:
        return usual
    axis = min((*reversed(usual.nest.grid), None), key=usual.cost)
    is_short = axis and axis.extent < max(usual.lanes, _LONGEST_SHORT_ROW + 1)
    overlap = round_up(axis.extent, usual.width(axis)) / axis.extent if axis and is_short else 1
    if (overlap > 1 or loops.regions.of_fold) and (rows := _with_whole_rows(loops)):
        best = min((*rows.nest.grid, None), key=rows.cost)
        may_be_scalar = axis and overlap > 1 and axis.extent <= _LONGEST_SHORT_ROW
        if (best or may_be_scalar) and rows.cost(best) < overlap * usual.cost(axis):
            return rows
    return usual


def _in_squares(loops: Loops, axis: Value, across: Value, side: int) -> Recipe:
    """For a transpose: vectors along `axis`, whose loads are contiguous `across` it."""
    recipe = loops.recipe.split(across, side)
    *block, row = (x for x in recipe.nest.grid if x not in loops.nest.grid)
    outer = (x for x in loops.order(axis) if x not in (across, axis))
    return recipe.reorder((*outer, *block, axis, row)).vectorise(axis, side).transpose(row)


def _in_vectors(loops: Loops, axis: Value | None, width: int) -> Recipe:
    """All of a recipe but its tasks."""
    order, by_lane = loops.order(axis), loops.by_lane(axis)
    loops = loops.with_more_totals(axis, width)
    recipe = loops.recipe.reorder(order)
    recipe = recipe.vectorise(axis, width) if axis else recipe
    for fold, (own, lanes, _) in loops.fold_blocks():
        recipe = recipe.vectorise_fold(fold, own, lanes)
    for fold in by_lane:
        recipe = recipe.reduce_by_lane(fold)
    for value, row in () if by_lane else loops.staged(axis, width):
        recipe = recipe.stage(value, row)
    stages = loops.stages(axis) if axis and width * 8 <= axis.extent else ()
    return recipe.fission(stages) if stages else recipe


def _recipe(loops: Loops, axis: Value | None) -> Recipe:
    width = loops.grid_width(axis, across := loops.tile_axis(axis))
    if axis and across:
        return _in_squares(loops, axis, across, width)
    return _in_vectors(loops, axis, width)


def schedules(loops: Loops) -> Iterator[Recipe]:
    return (loops.in_tasks(_recipe(loops, axis), loops.tasks(axis)) for axis in loops.axes())


def build(loops: Loops, schedule: Recipe, p: ProgramBuilder) -> None:
    p.add(schedule.statement)


def add_nest(
    p: ProgramBuilder, nest: Nest, target: VectorTarget, lanes: Value | None = None
) -> None:
    """For another family: one of its nests, on one thread. Vectors run along `lanes`, if given."""
    loops = Loops(Recipe.of(nest), target)
    if lanes:  # With one step for them all, a variable is always read and written whole.
        width = lanes.extent if lanes.extent <= 4 * target.lanes else loops.grid_width(lanes, None)
        recipes = iter([_in_vectors(loops, lanes, width)])
    else:
        recipes = (_recipe(loops, axis) for axis in loops.axes())
    p.add(p.choices.take(recipes).statement)
