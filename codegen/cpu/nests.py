"""Translates a nest's loops, reductions and scans.

A vector loop whose length is not a multiple of its width ends by stepping back, so that the last
vector overlaps the one before. Loads then need no masks; `fresh` marks the lanes that are new.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_kiln.codegen.cost.vectors import tile_side
from jax_kiln.codegen.cpu import prefetching
from jax_kiln.codegen.cpu.expressions import ExpressionEmitter
from jax_kiln.codegen.cpu.horizontal import merge_lanes
from jax_kiln.codegen.cpu.memory import Fresh, Lanes, Memory, Register
from jax_kiln.codegen.kernel.branches import Branch, branches_of, in_range_under
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.regions import Region
from jax_kiln.codegen.kernel.substitution import builder_of, substitute
from jax_kiln.codegen.kernel.values import Dot, Load, Reduce, Scan, in_order, mask_of, stride
from jax_kiln.codegen.llvm.writer import USUALLY, Loop, Scope, scalar_type, vector
from jax_kiln.codegen.loops.ir import Block, Tiling
from jax_kiln.codegen.loops.partial_sums import Level, is_float_sum, levels_of
from jax_kiln.hlo.dtypes import INDEX, DType
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div, power_of_two_below

Range = tuple[str | int, str | int]
_Row = Callable[[], contextlib.AbstractContextManager[None]]
"""Opens a scope in which the axes are bound to one row."""

_STRIP = 8  # Blocks. With more, memory would stand idle through the later stages.
_MOST_BRIEF_POINTS = 1 << 16  # Beside a compile, their time is nothing.
_ROWS_AT_ONCE, _MOST_TOTALS = 4, 8
_MOST_REPEATED_WORK = 6  # Operations and totals, in a loop that is written out for several rows.


class Vector(NamedTuple):
    axis: Value | None = None
    width: int = 1

    def step(self, axis: Value) -> int:
        return self.width if axis is self.axis else 1


class StagedRow(NamedTuple):
    slot: str
    lanes: int
    """How many rows lie side by side in it, when vectors run across rows."""


def _vector_of(block: Block | None) -> Vector:
    return Vector(block.axis, block.size) if block else Vector()


def _row_constants(folds: Sequence[Reduce], region: Region, axis: Value) -> list[Value]:
    """What their loop uses that is the same all along a row, and differs between rows."""
    inner = mask_of(folds[0].axes)
    users = [*folds, *(x for x in region.values if x.free & inner or x.dtype is INDEX)]
    used = {x for user in users for x in user.args if x.dtype is not INDEX}
    return sorted((x for x in used if x.free & axis.free and not x.free & inner), key=in_order)


class NestEmitter(ExpressionEmitter):
    def __init__(self, memory: Memory, sizes: Mapping[int, int]) -> None:
        super().__init__(memory, sizes)
        self._tiled_loads: dict[Value, Value] = {}
        self._staged: dict[Value, Value] = {}
        self._branches: dict[Value, Branch] = {}
        self._kept: dict[Value, tuple[str, Lanes]] = {}
        """Where the values are that earlier stages have left."""
        self._fresh: dict[Scope, Fresh] = {}
        self._filling: dict[Scope, dict[tuple[Value, str], StagedRow]] = {}
        """For a reduction's loop that is open, the staged rows that it is writing to the stack."""

    def digits(self, number: str, counts: Sequence[int]) -> list[str]:
        """`number`, written with `counts` as the bases."""
        f, rest, digits = self.f, number, []
        for count in reversed(counts[1:]):
            digits.append(f.emit(f"urem i64 {rest}, {count}"))
            rest = f.emit(f"udiv i64 {rest}, {count}")
        return [rest, *reversed(digits)][: len(counts)]

    def bind_point(self, axes: Sequence[Value], number: str) -> None:
        """Binds `axes` to their point with that number, counted in row-major order."""
        digits = self.digits(number, [axis.extent for axis in axes])
        for axis, digit in zip(axes, digits, strict=True):
            self.bind(axis, Lanes(digit))

    def emit(self, nest: Nest, tiling: Tiling) -> None:
        f, self._regions, self._order = self.f, nest.regions, tiling.order
        self._tiled_loads, self._staged = dict(tiling.transposed), dict(tiling.staged)
        self._fold_blocks, self._by_lane = dict(tiling.fold_blocks), tiling.by_lane
        self.memory.is_brief = nest.regions.trips(-1) < _MOST_BRIEF_POINTS
        self._branches = branches_of(nest, f.has_variables)
        chosen = self._vector = _vector_of(tiling.blocks[0] if tiling.blocks else None)
        scans = nest.regions.scans
        with contextlib.ExitStack() as loops:
            loops.enter_context(f.fence())
            ranges, shares = dict[Value, Range](), tiling.shares
            digits = self.digits("%task", [share.parts for share in shares])
            for (axis, count, span), digit in zip(shares, digits, strict=True):
                if span > 1:
                    start = f.emit(f"mul i64 {digit}, {span}")
                    is_last = f.emit(f"icmp eq i64 {digit}, {count - 1}")
                    end = f.emit(f"add i64 {start}, {span}")
                    ranges[axis] = start, f.select(is_last, "i64", str(axis.extent), end, 1)
                else:
                    self.bind(axis, Lanes(digit))
            mask, stores = None if scans else self._shared_mask(nest), nest.stores
            for n, axis in enumerate(tiling.order):
                if scans and axis in scans[0].axes:
                    loops.enter_context(self._scan_loop(scans[0], chosen))
                elif axis is chosen.axis and tiling.fissions:
                    loops.enter_context(self._in_stages(tiling.fissions, ranges.get(axis)))
                elif axis in ranges or all(axis is not share.axis for share in shares):
                    loops.enter_context(self.axis_loop(axis, chosen.step(axis), ranges.get(axis)))
                if mask and not mask.free & mask_of(tiling.order[n + 1 :]):
                    loops.enter_context(self._only_where(mask, nest))
                    mask, stores = None, [store._replace(mask=None) for store in stores]
            self._stores(stores, is_repeatable=not (scans or nest.may_be_in_place))
            for store, distance in () if chosen.axis else prefetching.at_cursors(nest):
                self._prefetch_at(store.buffer, store.values[0].dtype, store.offset, [distance])
        self._tiled_loads, self._staged, self._branches = {}, {}, {}

    @contextlib.contextmanager
    def axis_loop(
        self,
        axis: Value,
        width: int = 1,
        limits: Range | None = None,
        carried: Sequence[tuple[str, str]] = (),
    ) -> Iterator[Loop]:
        f = self.f
        with f.loop(*(limits or (0, axis.extent)), width, carried) as loop:
            start = loop.counter
            if axis.extent % width:
                start = f.smaller(loop.counter, axis.extent - width)
                self._fresh[f.scope] = Fresh(f, loop.counter, start, width)
            self.bind(axis, Lanes(start, width, int(width > 1)))
            yield loop

    @contextlib.contextmanager
    def _in_stages(self, stages: Sequence[Sequence[Value]], limits: Range | None) -> Iterator[None]:
        """Takes each strip of the vectors' axis through all `stages`, and then opens its loop."""
        f, (axis, width) = self.f, self._vector
        assert axis is not None
        start, end = limits or (0, axis.extent)
        with f.loop(start, end, _STRIP * width) as strip:
            span = (
                strip.counter,
                f.smaller(f.emit(f"add i64 {strip.counter}, {_STRIP * width}"), end),
            )
            for stage in (*stages, None):
                with self.axis_loop(axis, width, span) as loop:
                    place = Lanes(f.emit(f"sub i64 {loop.counter}, {strip.counter}"), width, 1)
                    self._kept = {x: (slot, place) for x, (slot, _) in self._kept.items()}
                    for x in stage or ():
                        name, slot = (
                            self.spread(x, width),
                            f.stack_slot(_STRIP * width * x.dtype.itemsize),
                        )
                        self.memory.store(slot, x.dtype, place, [name], None)
                        self._kept[x] = slot, place
                    if stage is None:
                        yield
        self._kept = {}

    def _fresh_lanes(self, axis: Value | None) -> Fresh | None:
        return self._fresh.get(self.f.scope.home(axis.free)) if axis else None

    def _shared_mask(self, nest: Nest) -> Value | None:
        """The mask of all of a scatter's stores, if it is the same in all lanes."""
        (mask, *others), lanes = {store.mask for store in nest.stores}, self._vector.axis
        if not nest.serial or not mask or others or self.f.has_variables:
            return None
        return None if lanes and mask.free & lanes.free else mask

    @contextlib.contextmanager
    def _only_where(self, mask: Value, nest: Nest) -> Iterator[None]:
        """For the rest of the open loop's body. Indices that pass the mask need no clamping."""
        scope = self.f.scope
        with self.f.when(self.spread(mask, 1), USUALLY):
            for clamped, given in in_range_under(mask, nest.values):
                if scope.home(given.free) is scope:
                    scope.values[clamped] = self.value(given)
            yield

    def _stores(self, stores: Sequence[Store], is_repeatable: bool) -> None:
        f = self.f
        for fold in self._regions.main.folds if self._staged else ():
            self.value(fold)  # First, so that the rows that it stages are there to be loaded.
        for store in stores:
            for value in store.inputs():
                self.value(value)
        for store in stores:
            free = mask_of(store.inputs())
            with f.within(f.scope.home(free)):
                axis, width = self._vector
                width = width if axis and free & axis.free else 1
                names = [self.spread(value, width) for value in store.values]
                index = self.value(store.offset)._replace(width=width)
                mask = self.value(store.mask) if store.mask else None
                fresh = self._fresh_lanes(axis) if width > 1 and not is_repeatable else None
                buffer, dtype = self.buffer(store.buffer), store.values[0].dtype
                self.memory.store(buffer, dtype, index, names, mask, fresh)

    def _prefetch_at(
        self, buffer: int, dtype: DType, offset: Value, distances: Iterable[int]
    ) -> None:
        f, scalar = self.f, f"i{8 * dtype.itemsize}"
        start = f.advance(self.buffer(buffer), scalar, self.value(offset).base)
        for distance in distances:
            f.prefetch(f.advance(start, scalar, distance))

    # Values that need more than an instruction

    def _row_of(self, value: Value) -> StagedRow | None:
        """Where a staged value is, if an earlier pass over this same row has stored it."""
        if value not in self._staged:
            return None
        scope = self.f.scope.home(value.free)
        outermost = scope.home(value.free & ~self._staged[value].free)
        while scope is not outermost and scope.parent and (value, "row") not in scope.values:
            scope = scope.parent
        return scope.values.get((value, "row"))

    def needs(self, value: Value) -> Sequence[Value]:
        if isinstance(value, Reduce) or value in self._tiled_loads or self._row_of(value):
            return ()
        if value in self._kept:
            return ()
        return self._branches[value].needs if value in self._branches else super().needs(value)

    def compute(self, value: Value) -> Any:
        if isinstance(value, Reduce):
            return self._reduce(value)
        if isinstance(value, Load) and value in self._tiled_loads:
            return self._load_through_tile(value, self._tiled_loads[value])
        if value in self._kept:
            slot, place = self._kept[value]
            return self.memory.load(slot, value.dtype, place)
        if value in self._branches:
            return self._branch(value)
        row = self._staged.get(value)
        if row is None:
            return super().compute(value)
        if staged := self._row_of(value):
            return self.memory.load(staged.slot, value.dtype, self._place_in(staged, row))
        result, scope = super().compute(value), self.f.scope
        is_first_pass = scope in self._filling and scope.home(row.free) is scope
        if is_first_pass:
            lanes = result.width // self.value(row).width
            staged = StagedRow(self.f.stack_slot(row.extent * lanes * value.dtype.itemsize), lanes)
            self._filling[scope][value, "row"] = staged
            place = self._place_in(staged, row)
            self.memory.store(staged.slot, value.dtype, place, [result.name], None)
        return result

    def _branch(self, wanted: Value) -> Register:
        f, selects, known = self.f, self._branches[wanted].selects, len(self.f.scope.values)
        around = (self.value(x).width for x in self._regions.axes if x.free & wanted.free)
        width = max(around, default=1)
        test, type_name = (
            self.spread(wanted.args[0], width),
            vector(scalar_type(wanted.dtype), width),
        )
        usual = [self.spread(x.args[2], width) for x in selects]

        def mixed() -> list[str]:
            pairs = zip([self.spread(x.args[1], width) for x in selects], usual, strict=True)
            return [f.select(test, type_name, x, y, width) if width > 1 else x for x, y in pairs]

        is_taken = f.any_lane(test, width) if width > 1 else test
        names = f.replace_when(is_taken, type_name, usual, mixed, is_rare=True)
        while len(f.scope.values) > known:  # The newest exist only behind the branch.
            f.scope.values.popitem()
        f.scope.values.update(
            (x, Register(name, width)) for x, name in zip(selects, names, strict=True)
        )
        return Register(names[selects.index(wanted)], width)

    def _place_in(self, staged: StagedRow, row: Value) -> Lanes:
        place: Lanes = self.value(row)
        if staged.lanes == 1:
            return place
        return Lanes(self.f.pure(f"mul i64 {place.base}, {staged.lanes}"), staged.lanes, 1)

    def _load_through_tile(self, load: Load, row: Value) -> Register:
        f, side, (lanes, _) = self.f, row.extent, self._vector
        (corner,) = substitute(load.args, {row: builder_of(row).index(0)})
        assert lanes is not None
        with f.within(f.scope.home(corner.free)):
            source, step = self.buffer(load.buffer), stride(corner, lanes) or 0
            tile = self.memory.transposed_tile(source, load.dtype, self.value(corner).base, step)
        return self.memory.load(tile, load.dtype, Lanes(self.value(row * side).base, side, 1))

    # Folds

    def _select(
        self,
        fresh_lanes: str | None,
        new: Sequence[str],
        old: Sequence[str],
        types: Sequence[str],
        width: int,
    ) -> list[str]:
        if fresh_lanes is None:
            return list(new)
        choices = zip(types, new, old, strict=True)
        return [self.f.select(fresh_lanes, t, x, y, width) for t, x, y in choices]

    def _level_loop(
        self, level: Level, start: str, carried: Sequence[tuple[str, str]]
    ) -> contextlib.AbstractContextManager[Loop]:
        f, extent = self.f, level.axis.extent
        limits: Range = (0, extent)
        if level.span:
            limits = start, f.smaller(f.emit(f"add i64 {start}, {level.span}"), extent)
        if level.is_innermost:
            return self.axis_loop(level.axis, level.step, limits, carried)
        return f.loop(*limits, level.step, carried)

    def _nested(
        self,
        levels: Sequence[Level],
        carried: list[tuple[str, str]],
        zeros: Sequence[str | None],
        step: Callable[[list[str]], list[str]],
        start: str = "0",
    ) -> list[str]:
        """The totals that are sums have `zeros`, for their blocks to start from."""
        if not levels:
            return step([name for _, name in carried])
        f, level, types = self.f, levels[0], [type_name for type_name, _ in carried]
        with self._level_loop(level, start, carried) as loop:
            afresh = [x if level.starts_afresh else None for x in zeros]
            states = list(zip(types, afresh, loop.carried, strict=True))
            body = f.scope
            self._filling[body] = {}
            inner = [(t, zero or total) for t, zero, total in states]
            results = self._nested(levels[1:], inner, zeros, step, loop.counter)
            loop.following = [
                f.emit(f"fadd {t} {total}, {x}") if zero else x
                for (t, zero, total), x in zip(states, results, strict=True)
            ]
        f.scope.values.update(self._filling.pop(body))  # Only now are its rows complete.
        if not level.is_innermost:
            f.scope.values.update(x for x in body.values.items() if isinstance(x[1], StagedRow))
        return loop.following

    def _fold_step(self, fold: Reduce, totals: Sequence[str], width: int) -> list[str]:
        f, inputs = self.f, [self.spread(x, width) for x in fold.inputs]
        if not isinstance(fold, Dot):
            return self.combine(fold.combiner, [*totals, *inputs], width)
        type_name = vector(scalar_type(fold.args[0].dtype), width)
        return [f.multiply_add(type_name, inputs[0], inputs[1], totals[0])]

    def _prefetch(self, fold: Reduce, own: Vector, width: int) -> None:
        regions, lanes = self._regions, self._vector.axis
        if own.axis and self._order:
            wanted = prefetching.along_rows(regions, fold, self._order[-1], self.sizes)
        elif width > 1 and lanes and not own.axis and isinstance(fold, Dot):
            wanted = prefetching.of_narrow_weights(regions, fold, lanes, width, self.sizes)
        elif width > 1 and lanes and not own.axis:
            wanted = prefetching.down_columns(regions, fold, lanes, width, self.sizes)
        else:
            return
        for load, distance in wanted:
            lines = range(distance, distance + width, tile_side(load.dtype))
            self._prefetch_at(load.buffer, load.dtype, load.offset, lines)

    def _totals(
        self,
        folds: Sequence[Reduce],
        own: Vector,
        width: int,
        rows: Sequence[_Row] = (contextlib.nullcontext,),
    ) -> list[list[str]]:
        """Runs one loop for all `folds` in all `rows`. For each row, it gives all their totals."""
        inits = [x for fold in folds for x in fold.inits]
        types = [vector(scalar_type(x.dtype), width) for x in inits] * len(rows)
        starts = [self.spread(x, width) for x in inits] * len(rows)

        def step(totals: list[str]) -> list[str]:
            old, new, fresh = iter(totals), [], self._fresh_lanes(own.axis)
            lanes = fresh.lanes if fresh else None  # Written last, it slows the loop by a third.
            for row in rows:
                with row():
                    self._prefetch(folds[0], own, width)
                    for fold in folds:
                        new += self._fold_step(fold, [next(old) for _ in fold.inits], width)
            return self._select(lanes, new, totals, types, width)

        axes = tuple(sorted(folds[0].axes, key=lambda axis: axis is own.axis))
        levels = levels_of(folds, [(axis, own.step(axis)) for axis in axes])
        are_sums = [is_float_sum(fold) for fold in folds for _ in fold.inits] * len(rows)
        zeros = [x if is_sum else None for x, is_sum in zip(starts, are_sums, strict=True)]
        totals = self._nested(levels, list(zip(types, starts, strict=True)), zeros, step)
        return [totals[n : n + len(inits)] for n in range(0, len(totals), len(inits))]

    def _reduce(self, wanted: Reduce) -> list[Register]:
        """Runs one loop for `wanted` and its siblings."""
        f, folds = self.f, self._regions.siblings[wanted]
        around = [self.value(x).width for x in self._regions.axes if x.free & wanted.free]
        width = max(around, default=1)
        if width > 1 and folds[0] in self._by_lane:
            totals = self._lane_by_lane(folds)
        elif width > 1 or folds[0] not in self._fold_blocks:
            (totals,) = self._totals(folds, Vector(), width)
        else:
            own = _vector_of(self._fold_blocks[folds[0]])
            totals = merge_lanes(self, folds, self._totals(folds, own, own.width), own.width)
        names = iter(totals)
        for fold in folds:
            f.scope.values[fold] = [Register(next(names), width) for _ in fold.inits]
        return list(f.scope.values[wanted])

    def _lane_by_lane(self, folds: Sequence[Reduce]) -> list[str]:
        """Reduces the block's rows a few at a time, each in vectors along itself."""
        f, memory, (axis, width) = self.f, self.memory, self._vector
        assert axis is not None
        region, own = self._regions.of_fold[folds[0]], _vector_of(self._fold_blocks[folds[0]])
        dtypes = [x.dtype for fold in folds for x in fold.inits]
        is_light = sum(region.operations.values()) + len(dtypes) <= _MOST_REPEATED_WORK
        room = _MOST_TOTALS // (len(dtypes) * ceil_div(own.width, width))
        count = power_of_two_below(min(width, _ROWS_AT_ONCE, max(room, 1))) if is_light else 1
        parts = min(own.width, max(width // count, 2))
        first, given = self.value(axis).base, {}
        for x in _row_constants(folds, region, axis):
            given[x] = f.stack_slot(width * x.dtype.itemsize)
            memory.store(given[x], x.dtype, Lanes("0", width, 1), [self.spread(x, width)], None)

        @contextlib.contextmanager
        def row(lane: str, index: str) -> Iterator[None]:
            with f.loop(0, 1):
                self.bind(axis, Lanes(index))
                for x, slot in given.items():
                    f.scope.values[x] = memory.load(slot, x.dtype, Lanes(lane))
                yield

        slots, span = [f.stack_slot(width * parts * x.itemsize) for x in dtypes], count * parts
        with f.loop(0, width, count) as group:
            lanes = [f.emit(f"add i64 {group.counter}, {n}") for n in range(count)]
            rows = [functools.partial(row, x, f.emit(f"add i64 {first}, {x}")) for x in lanes]
            totals = self._totals(folds, own, own.width, rows)
            names = merge_lanes(self, folds, totals, own.width, parts=parts)
            place = Lanes(f.emit(f"mul i64 {group.counter}, {parts}"), span, 1)
            for slot, dtype, name in zip(slots, dtypes, names, strict=True):
                memory.store(slot, dtype, place, [name], None)
        vectors = [
            [
                memory.load(x, t, Lanes(str(n), span, 1)).name
                for x, t in zip(slots, dtypes, strict=True)
            ]
            for n in range(0, width * parts, span)
        ]
        return merge_lanes(self, folds, vectors, span, rows=count)

    @contextlib.contextmanager
    def _scan_levels(
        self,
        scan: Scan,
        levels: Sequence[Level],
        carried: list[tuple[str, str]],
        width: int,
        start: str = "0",
    ) -> Iterator[list[Loop]]:
        """Opens a scan's loops. Each outer one carries the total of its blocks so far."""
        with self._level_loop(levels[0], start, carried) as loop:
            if len(levels) == 1:
                yield [loop]
                return
            with self._scan_levels(scan, levels[1:], carried, width, loop.counter) as inner:
                yield [loop, *inner]
            loop.following = self.combine(scan.combiner, loop.carried + inner[0].following, width)

    @contextlib.contextmanager
    def _scan_loop(self, scan: Scan, chosen: Vector) -> Iterator[None]:
        f, (axis,), combiner = self.f, scan.axes, scan.combiner
        width = chosen.width if chosen.axis and scan.free & chosen.axis.free else 1
        types = [vector(scalar_type(x.dtype), width) for x in scan.inits]
        identities = [self.spread(x, width) for x in scan.inits]
        carried = list(zip(types, identities, strict=True))
        levels = levels_of([scan], [(axis, chosen.step(axis))])
        with self._scan_levels(scan, levels, carried, width) as (*blocks, loop):
            names = [self.spread(x, width) for x in scan.inputs]
            if axis is chosen.axis:  # Scan within the vector, doubling the distance each round.
                fresh = self._fresh_lanes(axis)
                names = self._select(
                    fresh.lanes if fresh else None, names, identities, types, width
                )
                for distance in (1 << bit for bit in range(width.bit_length() - 1)):
                    picks = [width] * distance + list(range(width - distance))
                    pairs = zip(types, names, identities, strict=True)
                    earlier = [f.shuffle(*each, picks) for each in pairs]
                    names = self.combine(combiner, earlier + names, width)
            loop.following = names = self.combine(combiner, loop.carried + names, width)
            if axis is chosen.axis:
                last, typed = [width - 1] * width, zip(types, names, strict=True)
                loop.following = [f.shuffle(*each, "poison", last) for each in typed]
            for block in reversed(blocks):
                names = self.combine(combiner, block.carried + names, width)
            f.scope.values[scan] = [Register(name, width) for name in names]
            yield
