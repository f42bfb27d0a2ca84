"""Counts the instructions that a nest takes on a CPU, for each choice of the vectors' axis."""

from collections.abc import Iterable

from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.values import (
    Load,
    Reduce,
    mask_of,
    reachable,
    stride,
    terms,
    volume,
)
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.dtypes import INDEX, PRED, TUPLE, DType
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div, power_of_two_below

CACHE_LINE = 64
WIDEST_SHUFFLED_STRIDE = 7
_FEWEST_LOOKED_UP = 4  # Lanes.
_LIBRARY_CALL = 60  # Instructions, for each lane.
_ROW_OVERHEAD = 4  # Instructions for each total of a row, when a block of rows ends together.
_FEWEST_ROWS = 64  # Fewer do not pay for the longer code.
_LONGEST_ROW = 128  # Vectors. Beside more, the end of a row costs little.
_LONG_ROW_BYTES = 1024


def access_cost(stride: int | None, width: int) -> float:
    """Instructions to load `width` elements. A stride of None is an irregular one."""
    if stride is not None and abs(stride) <= 1:
        return 1 + (stride < 0)
    return 2 * abs(stride) if stride and abs(stride) <= WIDEST_SHUFFLED_STRIDE else 2 * width


def tile_side(dtype: DType) -> int:
    """Of the squares in which a transpose moves its elements."""
    return CACHE_LINE // dtype.itemsize


def padded_row(length: int, itemsize: int) -> int:
    """An odd number of cache lines, so that rows fall into different cache sets."""
    line = CACHE_LINE // itemsize
    return (ceil_div(length, line) | 1) * line


def transposable(load: Load, along: Value, vector: Value) -> bool:
    side = tile_side(load.dtype)
    if load.mask or min(along.extent, vector.extent) < side:
        return False
    return abs(stride(load.offset, vector) or 0) > 4 and stride(load.offset, along) == 1


def is_contiguous(store: Store, axis: Value) -> bool:
    return stride(store.offset, axis) in (0, len(store.values))


def longest_table(dtype: DType, width: int) -> int:
    """For a lookup in registers. Each of those costs about as much as a gather's lane does."""
    lanes = tile_side(dtype)
    return min(width, lanes) * lanes if dtype.itemsize >= 4 and width >= _FEWEST_LOOKED_UP else 0


def table_registers(load: Load, axis: Value, width: int, target: VectorTarget) -> int:
    """How many hold all that a gather along `axis` can reach. 0 if too many would."""
    if load.mask or load.buffer < 0 or stride(load.offset, axis) is not None:
        return 0
    varying = ((x, n) for x, n in terms(load.offset)[0].items() if x.free & axis.free)
    length = 1 + sum(abs(n) * x.high for x, n in varying)
    fits = target.has_two_register_permutes and length <= longest_table(load.dtype, width)
    return ceil_div(length, tile_side(load.dtype)) if fits else 0


class VectorCosts:
    """An axis of None stands for scalar code."""

    def __init__(self, nest: Nest, target: VectorTarget, whole: Value | None = None) -> None:
        """One vector holds all of the axis `whole`, whatever its length."""
        self.nest, self.regions, self.target, self.whole = nest, nest.regions, target, whole
        typed = (x for x in nest.values if x.free and x.dtype not in (INDEX, PRED, TUPLE))
        sizes = sorted(x.dtype.itemsize for x in typed) or [4]
        # A few wide values, such as the 64-bit counter of a random stream, may take two vectors.
        self.lanes = min(target.lanes * 4 // max(sizes[len(sizes) * 3 // 4], sizes[-1] // 2), 32)
        self.scans = self.regions.scans
        self._own_axes: dict[Value, tuple[float, Value | None]] = {}

    def width(self, axis: Value | None) -> int:
        """The lanes of one machine vector along `axis`."""
        if axis and axis is self.whole:
            return axis.extent
        if axis and self.nest.serial and axis.extent < 2 * self.lanes:
            # A load would stall on the store that it overlaps, so the vectors must fit exactly.
            if axis.extent < self.lanes and not self.regions.of_fold and not self.scans:
                return axis.extent
            return min(self.lanes, axis.extent & -axis.extent)
        return min(self.lanes, power_of_two_below(axis.extent)) if axis else 1

    def tile_axis(self, axis: Value | None) -> Value | None:
        """Another axis, along which loads are contiguous that are far apart along `axis`."""
        if axis is None or self.regions.of_fold or self.scans or self.nest.serial:
            return None
        loads, others = self.regions.main.loads, (x for x in self.nest.grid if x is not axis)
        suitable = (each for each in others if any(transposable(x, each, axis) for x in loads))
        return next(suitable, None)

    def _access(self, offset: Value, axis: Value | None, parts: int = 1, around: int = 0) -> float:
        trips = self.regions.trips(offset.free | around)
        if axis is None or not (offset.free | around) & axis.free:
            return trips * parts
        step, width = stride(offset, axis), self.width(axis)
        pieces = width.bit_count() if axis is self.whole else 1
        return trips / width * parts * pieces * access_cost(1 if step == parts else step, width)

    def _region(self, fold: Reduce | None, axis: Value | None) -> float:
        """Of the grid's body, or of a reduction's loop, which nothing that it varies can leave."""
        bit, width = axis.free if axis else 0, self.width(axis)
        region = self.regions.of_fold[fold] if fold else self.regions.main
        tile_axis = self.tile_axis(axis)

        def around(free: int) -> int:
            return fold.free if fold and free & mask_of(fold.axes) else 0

        loops = ((free | around(free), n) for free, n in region.operations.items())
        cost = sum(n * self.regions.trips(free) / (width if free & bit else 1) for free, n in loops)
        cost += sum(_LIBRARY_CALL * self.regions.trips(x.free) for x in region.calls)
        for load in region.loads:
            if axis and tile_axis and transposable(load, tile_axis, axis):
                cost += 6 * self.regions.trips(load.free) / width
            elif axis and (registers := table_registers(load, axis, width, self.target)):
                cost += 2 * registers * self.regions.trips(load.free | around(load.free)) / width
            else:
                cost += self._access(load.offset, axis, around=around(load.free))
        return cost

    def _folds(self, folds: Iterable[Reduce], axis: Value | None) -> float:
        bit = axis.free if axis else 0
        return sum(
            self._by_lane(x, axis) or self._fold(x, axis) if x.free & bit else self.own_axis(x)[0]
            for x in folds
        )

    def _by_lane(self, fold: Reduce, axis: Value | None) -> float | None:
        """Its cost with vectors along each row, and then one transposing sum of a block of rows.

        None unless that is cheaper than vectors across the rows, along `axis` of the grid.
        """
        if axis is None or axis not in self.nest.grid or self.width(axis).bit_count() > 1:
            return None
        if self.scans or self.nest.serial or self.regions.nested(fold):
            return None
        siblings, (cost, own) = self.regions.siblings[fold], self.own_axis(fold)
        rows, totals = self.regions.trips(fold.free), [x for each in siblings for x in each.inits]
        if not own or fold not in self.regions.outermost or mask_of(totals) or rows < _FEWEST_ROWS:
            return None
        if volume(fold.axes) > _LONGEST_ROW * self.lanes or self._rereads_long_rows(fold, axis):
            return None
        cost += rows * (_ROW_OVERHEAD * len(totals) - self._across_lanes(fold, self.width(own)))
        return cost if cost < self._fold(fold, axis) else None

    def _rereads_long_rows(self, fold: Reduce, axis: Value) -> bool:
        """Those come from the second-level cache, which serves one stream faster than several."""
        rows = (x for x in self.regions.of_fold[fold].loads if x.free & axis.free)
        sizes = (x.dtype.itemsize for x in rows if fold.free & ~x.free)
        return volume(fold.axes) * max(sizes, default=0) >= _LONG_ROW_BYTES

    def by_lane(self, axis: Value | None) -> list[Reduce]:
        folds = self.regions.of_fold
        return [x for x in folds if axis and x.free & axis.free and self._by_lane(x, axis)]

    def _combining(self, fold: Reduce) -> int:
        operations = sum(map(is_arithmetic, reachable(fold.combiner.results)))
        return len(self.regions.siblings[fold]) * operations

    def _across_lanes(self, fold: Reduce, width: int) -> int:
        return 2 * self._combining(fold) * width.bit_length()

    def _fold(self, fold: Reduce, axis: Value | None) -> float:
        regions, width = self.regions, self.width(axis)
        steps = regions.trips(fold.free | mask_of(fold.axes))
        cost = self._region(fold, axis) + self._combining(fold) * steps / width
        cost += self._folds(self.regions.nested(fold), axis)
        if axis in fold.axes:  # The lanes are combined at the end.
            cost += self._across_lanes(fold, width) * regions.trips(fold.free)
        return cost

    def own_axis(self, fold: Reduce) -> tuple[float, Value | None]:
        """A reduction's cost and best axis, when it depends on no vector axis around it."""
        if fold not in self._own_axes:
            candidates = [None] if fold.is_ordered else [*reversed(fold.axes), None]
            costs = [(self._fold(fold, axis), axis) for axis in candidates]
            self._own_axes[fold] = min(costs, key=lambda pair: pair[0])
        return self._own_axes[fold]

    def instructions(self, axis: Value | None) -> float:
        cost = self._region(None, axis) + self._folds(self.regions.outermost, axis)
        for store in self.nest.stores:  # A scattered store is worse than a scattered load.
            penalty = 1 if axis is None or is_contiguous(store, axis) else 3
            cost += self._access(store.offset, axis, len(store.values)) * penalty
        for scan in self.scans:
            rounds = self.width(axis).bit_length() if axis in scan.axes else 2
            cost += 2 * rounds * self.regions.trips(scan.free) / self.width(axis)
        return cost
