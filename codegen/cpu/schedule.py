"""Chooses a nest's loop order, vector axes and division into tasks, by counting instructions."""

import dataclasses
from typing import NamedTuple

from jax_kiln.codegen.cost.model import memory_seconds
from jax_kiln.codegen.cpu.memory import access_cost, tile_side
from jax_kiln.codegen.cpu.target import CYCLES_PER_SECOND, CpuTarget
from jax_kiln.codegen.kernel.ir import Nest, Store, mask_of, reachable, stride
from jax_kiln.codegen.kernel.regions import Region, Regions, is_arithmetic
from jax_kiln.hlo.dtypes import INDEX, PRED, TUPLE
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div, power_of_two_below

SECONDS_PER_TASK = 5e-6  # Handing work to a spinning thread takes about a microsecond.
MOST_TASKS = 256
_LONG_RUN = 1 << 27  # Operations.
_LONGEST_STAGED_ROW = 8192
_WORTH_STAGING = 10  # Operations that recomputing a value must take for storing it to be better.


class Vector(NamedTuple):
    axis: Value | None = None
    width: int = 1

    def step(self, axis: Value) -> int:
        return self.width if axis is self.axis else 1


@dataclasses.dataclass
class Schedule:
    order: Index
    vector: Vector
    fold_vectors: dict[Value, Vector]
    """For each reduction, if it depends on no vector axis around it."""
    instructions: float
    seconds: float
    transposed: Value | None = None
    """An axis along which some loads are contiguous.

    It is tiled, and they pass through the stack.
    """
    staged: dict[Value, Value] = dataclasses.field(default_factory=dict)
    """Values that several passes over a row need, and the row's axis.

    The first pass stores them.
    """


def transposable(load: Value, along: Value, vector: Value) -> bool:
    offset, *mask = load.args
    if mask or load.dtype.itemsize < 4 or min(along.extent, vector.extent) < tile_side(load.dtype):
        return False
    return abs(stride(offset, vector) or 0) > 4 and stride(offset, along) == 1


def _is_contiguous(store: Store, axis: Value) -> bool:
    return stride(store.offset, axis) in (0, len(store.values))


class _Planner:
    def __init__(self, nest: Nest, regions: Regions, target: CpuTarget) -> None:
        self.nest, self.regions, self.target = nest, regions, target
        typed = (x for x in regions.values if x.free and x.dtype not in (INDEX, PRED, TUPLE))
        sizes = sorted(x.dtype.itemsize for x in typed) or [4]
        # A few wide values, such as the 64-bit counter of a random stream, may take two vectors.
        self.lanes = min(target.lanes * 4 // max(sizes[len(sizes) * 3 // 4], sizes[-1] // 2), 32)
        self.scans = [value for value in regions.main.values if value.op == "scan"]
        self._own_axes: dict[Value, tuple[float, Value | None]] = {}

    def _base_width(self, axis: Value | None) -> int:
        return min(self.lanes, power_of_two_below(axis.extent)) if axis else 1

    def _tile_axis(self, axis: Value | None) -> Value | None:
        if axis is None or self.regions.of_fold or self.scans or self.nest.serial:
            return None
        loads, others = self.regions.main.loads, (x for x in self.nest.grid if x is not axis)
        suitable = (each for each in others if any(transposable(x, each, axis) for x in loads))
        return next(suitable, None)

    def _access_cost(self, offset: Value, axis: Value | None, parts: int = 1) -> float:
        trips = self.regions.trips(offset.free)
        if axis is None or not offset.free & axis.free:
            return trips * parts
        step, width = stride(offset, axis), self._base_width(axis)
        return trips / width * parts * access_cost(1 if step == parts else step, width)

    def _region_cost(
        self, region: Region, axis: Value | None, tile_axis: Value | None = None
    ) -> float:
        bit, width = axis.free if axis else 0, self._base_width(axis)
        cost = sum(
            n * self.regions.trips(free) / (width if free & bit else 1)
            for free, n in region.operations.items()
        )
        for load in region.loads:
            if axis and tile_axis and transposable(load, tile_axis, axis):
                cost += 6 * self.regions.trips(load.free) / width
            else:
                cost += self._access_cost(load.args[0], axis)
        for fold in region.folds:
            cost += self._fold_cost(fold, axis) if fold.free & bit else self._own_axis(fold)[0]
        return cost

    def _fold_cost(self, fold: Value, axis: Value | None) -> float:
        regions, width = self.regions, self._base_width(axis)
        steps = regions.trips(fold.free | mask_of(fold.attr.axes))
        operations = sum(map(is_arithmetic, reachable(fold.attr.combiner.results)))
        combining = len(regions.siblings[fold]) * operations
        cost = self._region_cost(regions.of_fold[fold], axis) + combining * steps / width
        if axis in fold.attr.axes:  # The lanes are combined at the end.
            cost += 2 * combining * width.bit_length() * regions.trips(fold.free)
        return cost

    def _accumulators(self, fold: Value) -> int:
        return sum(len(each.args) // 2 for each in self.regions.siblings[fold])

    def _own_axis(self, fold: Value) -> tuple[float, Value | None]:
        if fold not in self._own_axes:
            candidates = [None] if fold.attr.ordered else [*reversed(fold.attr.axes), None]
            costs = [(self._fold_cost(fold, axis), axis) for axis in candidates]
            self._own_axes[fold] = min(costs, key=lambda pair: pair[0])
        return self._own_axes[fold]

    def _cost(self, axis: Value | None) -> float:
        cost = self._region_cost(self.regions.main, axis, self._tile_axis(axis))
        for store in self.nest.stores:  # A scattered store is worse than a scattered load.
            penalty = 1 if axis is None or _is_contiguous(store, axis) else 3
            cost += self._access_cost(store.offset, axis, len(store.values)) * penalty
        for scan in self.scans:
            rounds = self._base_width(axis).bit_length() if axis in scan.attr.axes else 2
            cost += 2 * rounds * self.regions.trips(scan.free) / self._base_width(axis)
        return cost

    def _vector(self, axis: Value | None, region: Region, most: int) -> Vector:
        """Up to `most` machine vectors at once, which hides latency, if few lanes are wasted."""
        if axis is None:
            return Vector()
        operations = sum(n for free, n in region.operations.items() if free & axis.free)
        is_strided = any(stride(load.args[0], axis) not in (0, 1) for load in region.loads)
        if is_strided or operations > 500:
            most = 1
        # Twice the vectors take twice as long to compile, which only a long run pays back.
        is_cheap = operations <= 12 or self.regions.trips(-1) * operations >= _LONG_RUN
        base, extent = self._base_width(axis), axis.extent
        width = base * min(most, 8 if operations <= 2 else 4 if is_cheap else 2)
        while width > base and (width > min(extent, 128) or -extent % width > extent / 8):
            width //= 2
        return Vector(axis, width)

    def _grid_vector(self, axis: Value | None, tile_axis: Value | None) -> Vector:
        main, folds = self.regions.main, self.regions.of_fold
        if axis and tile_axis:
            load = next(x for x in main.loads if transposable(x, tile_axis, axis))
            return Vector(axis, tile_side(load.dtype))
        if axis is None or any(axis in scan.attr.axes for scan in self.scans):
            return Vector(axis, self._base_width(axis))
        if not all(_is_contiguous(store, axis) for store in self.nest.stores):
            return self._vector(axis, main, 1)
        most = 2 if self.regions.trips(-1) >= 1 << 14 else 1
        is_deep = sum(main.operations.values()) >= 40
        carrying = [fold for fold in folds if fold.free & axis.free]
        if not carrying:
            return self._vector(axis, main, 4 if self.scans or (is_deep and most > 1) else most)
        room = max(1, 4 * most // sum(map(self._accumulators, carrying)))
        most = 2 if is_deep else power_of_two_below(room)
        vectors = (self._vector(axis, folds[fold], most) for fold in carrying)
        return min(vectors, key=lambda each: each.width)

    def _fold_vector(self, fold: Value) -> Vector:
        is_long = self.regions.trips(mask_of(fold.attr.axes)) >= 16 * self.lanes
        most = 4 if is_long and self._accumulators(fold) <= 2 else 1
        return self._vector(self._own_axis(fold)[1], self.regions.of_fold[fold], most)

    def _order(self, axis: Value | None) -> Index:
        nest, grid = self.nest, mask_of(self.nest.grid)
        # A scan's inputs are computed at the top of its loop, so that loop must be the innermost.
        if not self.scans and any(grid & ~fold.free for fold in self.regions.main.folds):
            return nest.grid  # Fusion put the rows first.
        last = [*([axis] if axis else []), *(scan.attr.axes[0] for scan in self.scans)]
        others = [each for each in nest.grid if each not in nest.serial and each not in last]
        others.sort(key=lambda each: -abs(stride(nest.stores[0].offset, each) or 1 << 62))
        return tuple(dict.fromkeys([*others, *nest.serial, *last]))

    def _staged(self, vector: Value | None) -> dict[Value, Value]:
        regions, staged = self.regions, {}
        for fold, region in regions.of_fold.items():
            row = fold.attr.axes[-1]
            is_across_rows = vector and fold.free & vector.free
            if len(fold.attr.axes) > 1 or row.extent > _LONGEST_STAGED_ROW or is_across_rows:
                continue
            later = [each for other, each in regions.of_fold.items() if other.number > fold.number]
            for other in (regions.main, *later):
                users = [x for x in other.values - region.values if x.free & row.free]
                for value in {arg for user in users for arg in user.args} & region.values:
                    varies = value.dtype.is_float and value.free & row.free
                    if varies and self._depth_in_row(value, row) >= _WORTH_STAGING:
                        staged[value] = row
        return dict(sorted(staged.items(), key=lambda pair: pair[0].number)[-4:])

    @staticmethod
    def _depth_in_row(value: Value, row: Value) -> int:
        seen, pending = {value}, [value]
        while pending and len(seen) < 4 * _WORTH_STAGING:
            args = [arg for arg in pending.pop().args if arg.free & row.free and arg not in seen]
            pending += args
            seen.update(args)
        return sum(map(is_arithmetic, seen))

    def plan(self) -> Schedule:
        candidates = [axis for axis in reversed(self.nest.grid) if axis not in self.nest.serial]
        costs = {axis: self._cost(axis) for axis in (*candidates, None)}
        ranked = sorted(costs, key=costs.__getitem__)
        axis = ranked[min(self.target.variant, max(len(candidates) - 1, 0))]
        cost, tile_axis, trips = costs[axis], self._tile_axis(axis), self.regions.trips
        written = sum(trips(x.offset.free) * x.values[0].dtype.itemsize for x in self.nest.stores)
        return Schedule(
            order=self._order(axis),
            vector=self._grid_vector(axis, tile_axis),
            fold_vectors={fold: self._fold_vector(fold) for fold in self.regions.of_fold},
            instructions=cost,
            seconds=max(cost / CYCLES_PER_SECOND / 1.5, memory_seconds(self.target, written) / 2),
            transposed=tile_axis,
            staged=self._staged(axis),
        )


def choose_schedule(nest: Nest, regions: Regions, target: CpuTarget) -> Schedule:
    return _Planner(nest, regions, target).plan()


class Tasks(NamedTuple):
    """Each task has one step of all but the last of `axes`, and `chunk` steps of the last."""

    axes: Index = ()
    chunk: int = 0
    counts: tuple[int, ...] = ()


def divide_into_tasks(nest: Nest, regions: Regions, schedule: Schedule, order: Index) -> Tasks:
    wanted = min(int(schedule.seconds / SECONDS_PER_TASK), MOST_TASKS)
    scanned = (x.attr.axes[0] for x in regions.main.values if x.op == "scan")
    whole = mask_of(nest.serial) | mask_of(scanned)
    for fold in regions.main.folds:  # Tasks that shared a row would each reduce all of it.
        if fold.free:
            whole |= mask_of(nest.grid) & ~fold.free
    counts: list[int] = []
    chunk = 0
    for axis in order if wanted >= 2 else ():
        if axis.free & whole:
            break
        # A last, partial step stays with its neighbour.
        steps = axis.extent // schedule.vector.step(axis)
        chunk = ceil_div(steps, wanted)
        counts.append(ceil_div(steps, chunk))
        wanted //= counts[-1]
        if chunk > 1 or wanted < 2 or axis is schedule.vector.axis:
            break
    return Tasks(order[: len(counts)], chunk, tuple(counts))
