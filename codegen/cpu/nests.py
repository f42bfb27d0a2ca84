"""Emits a nest's loops, reductions and scans.

A vector loop whose length is not a multiple of its width ends by stepping back, so that the last
vector overlaps the one before. Loads then need no masks; `fresh` marks the lanes that are new.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax_kiln.codegen.cpu.expressions import ExpressionEmitter
from jax_kiln.codegen.cpu.llvm import Function, Loop, Scope, lane_numbers, scalar_type, vector
from jax_kiln.codegen.cpu.memory import Fresh, Lanes, Register, tile_side
from jax_kiln.codegen.cpu.schedule import (
    Schedule,
    Tasks,
    Vector,
    choose_schedule,
    divide_into_tasks,
    transposable,
)
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.kernel.ir import Nest, mask_of, reads_what_it_writes, stride, varying
from jax_kiln.codegen.kernel.regions import Regions, fold_inits, fold_inputs
from jax_kiln.codegen.kernel.substitution import builder_of, replace_axes, substitute
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div

Range = tuple[str | int, str | int]


class PlannedNest:
    def __init__(self, nest: Nest, target: CpuTarget) -> None:
        self.nest, self.regions = nest, Regions(nest)
        self.schedule = choose_schedule(nest, self.regions, target)
        self.order = self.schedule.order
        values = self.regions.values
        self.is_in_place = reads_what_it_writes(nest, values) or any(x.op == "scan" for x in values)
        """Whether doing a point twice would be wrong."""
        self.tiled_loads: dict[Value, Value] = {}
        """For a load that passes through a transposed tile, the axis that picks the tile's row."""
        if self.schedule.transposed:
            self._tile(self.schedule, self.schedule.transposed)
        self.tasks = Tasks()

    def _tile(self, schedule: Schedule, axis: Value) -> None:
        b, (lanes, side) = builder_of(axis), schedule.vector
        assert lanes is not None
        block, row = b.new_axis(ceil_div(axis.extent, side)), b.new_axis(side)
        position = b.cap(block * side, axis.extent - side) + row
        self.nest = replace_axes(self.nest, {axis: (position, (block, row))})
        if self.is_in_place and axis.extent % side:
            is_new = b.within(position - block * side, side)
            stores = self.nest.stores
            self.nest.stores = [
                s._replace(mask=s.mask & is_new if s.mask else is_new) for s in stores
            ]
        self.regions = Regions(self.nest)
        outer = [each for each in varying((*self.order, block)) if each not in (axis, lanes)]
        self.order = (*outer, lanes, row)
        loads = (x for x in self.regions.main.loads if tile_side(x.dtype) == side)
        self.tiled_loads = {x: row for x in loads if transposable(x, row, lanes)}

    def divide(self) -> int:
        """Lets threads share it. Returns the number of tasks."""
        self.tasks = divide_into_tasks(self.nest, self.regions, self.schedule, self.order)
        return math.prod(self.tasks.counts)


class NestEmitter(ExpressionEmitter):
    def __init__(self, f: Function, index_type: str, target: CpuTarget) -> None:
        super().__init__(f, index_type)
        self.target = target
        self._tiled_loads: dict[Value, Value] = {}
        self._staged: dict[Value, Value] = {}
        self._fresh: dict[Scope, Fresh] = {}
        self._filling: dict[Scope, dict[tuple[Value, str], str]] = {}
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

    @contextlib.contextmanager
    def task_of(self, axes: Index) -> Iterator[None]:
        """Each task is one point of `axes`."""
        with self.f.loop(0, 1):
            self.bind_point(axes, "%task")
            yield

    def emit(self, nest: Nest | PlannedNest) -> None:
        plan = self.plan = nest if isinstance(nest, PlannedNest) else PlannedNest(nest, self.target)
        f, tasks, chosen = self.f, plan.tasks, plan.schedule.vector
        self._tiled_loads, self._staged = plan.tiled_loads, plan.schedule.staged
        with contextlib.ExitStack() as loops:
            loops.enter_context(f.loop(0, 1))
            ranges: dict[Value, Range] = {}
            for axis, digit in zip(tasks.axes, self.digits("%task", tasks.counts), strict=True):
                span = tasks.chunk * chosen.step(axis)
                if axis is tasks.axes[-1] and span > 1:
                    start = f.emit(f"mul i64 {digit}, {span}")
                    is_last = f.emit(f"icmp eq i64 {digit}, {tasks.counts[-1] - 1}")
                    end = f.emit(f"add i64 {start}, {span}")
                    ranges[axis] = start, f.select(is_last, "i64", str(axis.extent), end, 1)
                else:
                    self.bind(axis, Lanes(digit))
            scans = [value for value in plan.regions.main.values if value.op == "scan"]
            for axis in plan.order:
                if scans and axis in scans[0].attr.axes:
                    loops.enter_context(self._scan_loop(scans[0], chosen, ranges.get(axis)))
                elif axis in ranges or axis not in tasks.axes:
                    loops.enter_context(self.axis_loop(axis, chosen.step(axis), ranges.get(axis)))
            self._stores(plan)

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
                overlap = f.emit(f"trunc i64 {f.emit(f'sub i64 {loop.counter}, {start}')} to i32")
                lanes = f"{vector('i32', width)} {lane_numbers(range(width))}"
                is_new = f.emit(f"icmp sge {lanes}, {f.splat(overlap, 'i32', width)}")
                self._fresh[f.scope] = Fresh(is_new, f.emit(f"icmp ne i32 {overlap}, 0"))
            self.bind(axis, Lanes(start, width, int(width > 1)))
            yield loop

    def _fresh_lanes(self, axis: Value | None) -> Fresh | None:
        return self._fresh.get(self.f.scope.home(axis.free)) if axis else None

    def _stores(self, plan: PlannedNest) -> None:
        f, stores = self.f, plan.nest.stores
        for store in stores:
            for value in store.inputs():
                self.value(value)
        for store in stores:
            free = mask_of(store.inputs())
            with f.within(f.scope.home(free)):
                axis, width = plan.schedule.vector
                width = width if axis and free & axis.free else 1
                names = [self.spread(value, width) for value in store.values]
                index = self.value(store.offset)._replace(width=width)
                mask = self.value(store.mask) if store.mask else None
                fresh = self._fresh_lanes(axis) if plan.is_in_place and width > 1 else None
                buffer, dtype = self.buffer(store.buffer), store.values[0].dtype
                self.memory.store(buffer, dtype, index, names, mask, fresh)

    # Values that need more than an instruction

    def _row_of(self, value: Value) -> str | None:
        """Where a staged value is, if an earlier pass over this same row has stored it."""
        if value not in self._staged:
            return None
        scope = self.f.scope.home(value.free)
        outermost = scope.home(value.free & ~self._staged[value].free)
        while scope is not outermost and scope.parent and (value, "row") not in scope.values:
            scope = scope.parent
        return scope.values.get((value, "row"))

    def needs(self, value: Value) -> Sequence[Value]:
        if value.op in ("reduce", "dot") or value in self._tiled_loads or self._row_of(value):
            return ()
        return super().needs(value)

    def compute(self, value: Value) -> Any:
        if value.op in ("reduce", "dot"):
            return self._reduce(value)
        if value in self._tiled_loads:
            return self._load_through_tile(value, self._tiled_loads[value])
        row = self._staged.get(value)
        if row is None:
            return super().compute(value)
        if slot := self._row_of(value):
            return self.memory.load(slot, value.dtype, self.value(row))
        result, scope = super().compute(value), self.f.scope
        is_first_pass = scope in self._filling and scope.home(row.free) is scope
        if is_first_pass and result.width == self.value(row).width:
            slot = self.f.stack_slot(row.extent * value.dtype.itemsize)
            self._filling[scope][value, "row"] = slot
            self.memory.store(slot, value.dtype, self.value(row), [result.name], None)
        return result

    def _load_through_tile(self, load: Value, row: Value) -> Register:
        f, side, (lanes, _) = self.f, row.extent, self.plan.schedule.vector
        (corner,) = substitute(load.args, {row: builder_of(row).index(0)})
        assert lanes is not None
        with f.within(f.scope.home(corner.free)):
            source, step = self.buffer(load.attr.buffer), stride(corner, lanes) or 0
            tile = self.memory.transposed_tile(source, load.dtype, self.value(corner).base, step)
        return self.memory.load(tile, load.dtype, Lanes(self.value(row * side).base, side, 1))

    # Folds

    def _select(
        self,
        fresh: Fresh | None,
        new: Sequence[str],
        old: Sequence[str],
        types: Sequence[str],
        width: int,
    ) -> list[str]:
        if fresh is None:
            return list(new)
        choices = zip(types, new, old, strict=True)
        return [self.f.select(fresh.lanes, t, x, y, width) for t, x, y in choices]

    def _nested(
        self,
        axes: Index,
        chosen: Vector,
        carried: list[tuple[str, str]],
        step: Callable[[list[str]], list[str]],
    ) -> list[str]:
        if not axes:
            return step([name for _, name in carried])
        with self.axis_loop(axes[0], chosen.step(axes[0]), carried=carried) as loop:
            inner = list(zip((type_name for type_name, _ in carried), loop.carried, strict=True))
            body = self.f.scope
            self._filling[body] = {}
            loop.following = self._nested(axes[1:], chosen, inner, step)
        self.f.scope.values.update(self._filling.pop(body))  # Only now are its rows complete.
        return loop.following

    def _fold_step(self, fold: Value, totals: Sequence[str], width: int) -> list[str]:
        f, inputs = self.f, [self.spread(x, width) for x in fold_inputs(fold)]
        if fold.op == "reduce":
            return self.combine(fold.attr.combiner, [*totals, *inputs], width)
        type_name = vector(scalar_type(fold.args[0].dtype), width)
        return [f.multiply_add(type_name, inputs[0], inputs[1], totals[0])]

    def _reduce(self, wanted: Value) -> list[Register]:
        """Runs one loop for `wanted` and its siblings."""
        f, folds = self.f, self.plan.regions.siblings[wanted]
        around = [self.value(x).width for x in self.plan.regions.axes if x.free & wanted.free]
        own = self.plan.schedule.fold_vectors[folds[0]] if max(around, default=1) == 1 else Vector()
        width, inits = max([own.width, *around]), [fold_inits(fold) for fold in folds]
        types = [vector(scalar_type(x.dtype), width) for group in inits for x in group]
        starts = [self.spread(x, width) for group in inits for x in group]

        def by_fold(names: Sequence[str]) -> list[list[str]]:
            remaining = iter(names)
            return [[next(remaining) for _ in group] for group in inits]

        def step(totals: list[str]) -> list[str]:
            pairs = zip(folds, by_fold(totals), strict=True)
            new = [x for fold, old in pairs for x in self._fold_step(fold, old, width)]
            return self._select(self._fresh_lanes(own.axis), new, totals, types, width)

        axes = tuple(sorted(wanted.attr.axes, key=lambda axis: axis is own.axis))
        totals = self._nested(axes, own, list(zip(types, starts, strict=True)), step)
        for fold, names in zip(folds, by_fold(totals), strict=True):
            results = self._across_lanes(fold, names, width) if own.axis else names
            f.scope.values[fold] = [Register(name, 1 if own.axis else width) for name in results]
        return list(f.scope.values[wanted])

    def _across_lanes(self, fold: Value, names: list[str], width: int) -> list[str]:
        f, scalars = self.f, [scalar_type(x.dtype) for x in fold_inits(fold)]
        while width > 1:
            half = width // 2
            parts = [
                f.shuffle(vector(scalar, width), name, "poison", range(start, start + half))
                if half > 1
                else f.emit(f"extractelement {vector(scalar, width)} {name}, i32 {start}")
                for start in (0, half)
                for scalar, name in zip(scalars, names, strict=True)
            ]
            names, width = self.combine(fold.attr.combiner, parts, half), half
        return names

    @contextlib.contextmanager
    def _scan_loop(self, scan: Value, chosen: Vector, limits: Range | None) -> Iterator[None]:
        f, (axis,), combiner = self.f, scan.attr.axes, scan.attr.combiner
        width = chosen.width if chosen.axis and scan.free & chosen.axis.free else 1
        types = [vector(scalar_type(x.dtype), width) for x in fold_inits(scan)]
        identities = [self.spread(x, width) for x in fold_inits(scan)]
        carried = list(zip(types, identities, strict=True))
        with self.axis_loop(axis, chosen.step(axis), limits, carried) as loop:
            names = [self.spread(x, width) for x in fold_inputs(scan)]
            if axis is chosen.axis:  # Scan within the vector, doubling the distance each round.
                names = self._select(self._fresh_lanes(axis), names, identities, types, width)
                for distance in (1 << bit for bit in range(width.bit_length() - 1)):
                    picks = [width] * distance + list(range(width - distance))
                    pairs = zip(types, names, identities, strict=True)
                    earlier = [f.shuffle(*each, picks) for each in pairs]
                    names = self.combine(combiner, earlier + names, width)
            loop.following = names = self.combine(combiner, loop.carried + names, width)
            if axis is chosen.axis:
                last, typed = [width - 1] * width, zip(types, names, strict=True)
                loop.following = [f.shuffle(*each, "poison", last) for each in typed]
            f.scope.values[scan] = [Register(name, width) for name in names]
            yield
