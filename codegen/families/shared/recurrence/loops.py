"""Writes a recurrence: unrolls its small nests, and gives each element of its state a variable."""

import dataclasses
import math
from collections.abc import Sequence

from jax_kiln.codegen.cost.vectors import VectorCosts
from jax_kiln.codegen.families.cpu import vector_loops
from jax_kiln.codegen.families.gpu import thread_tiles
from jax_kiln.codegen.families.shared.recurrence.batches import accesses
from jax_kiln.codegen.families.shared.recurrence.schedule import (
    MOST_UNROLLED,
    Recurrence,
    RecurrenceSchedule,
    in_loop,
    steps_of,
)
from jax_kiln.codegen.families.shared.recurrence.staging import Staging
from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, moving, substitute, substitute_nest
from jax_kiln.codegen.kernel.unrolling import unroll, unrolled_size
from jax_kiln.codegen.kernel.values import Load, Scan, only
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import (
    Block,
    Compute,
    If,
    Statement,
    While,
    bodies_of,
    nests_of,
    with_bodies,
)
from jax_kiln.codegen.schedule.statements import polling
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div, power_of_two_above

_MOST_SCALARS = 400  # Values, for a nest that would otherwise use vectors.
_MOST_GROWTH = 5  # Scalars for each instruction of the rolled nest.
_MOST_VECTORS = 500  # Values in all, for a batch.
_LONGEST_SCALAR_RUN = 36


def _vector_axes(costs: VectorCosts) -> list[Value]:
    """Those that fill a few whole vectors, and are worth them."""
    nest = costs.nest

    def fits(axis: Value | None) -> bool:
        return bool(axis and 4 <= axis.extent <= 2 * costs.lanes and axis.extent.bit_count() == 1)

    candidates = [axis for axis in nest.grid if fits(axis) and axis not in nest.serial]
    best = min(candidates, key=costs.instructions, default=None)
    if best and 2.5 * costs.instructions(best) <= costs.instructions(None):
        return [best]
    own = (costs.own_axis(fold)[1] for fold in nest.regions.of_fold)
    return [
        axis for axis in own if axis and fits(axis) and axis.extent >= 8 and axis not in nest.grid
    ]


def _with_scalar_copies(pieces: list[list[Nest]]) -> list[list[Nest]]:
    """Where all arithmetic is scalar, so are short copies: a vector's load waits for the scalar
    stores that it spans, and keeps the state out of registers."""

    def is_copy(nest: Nest) -> bool:
        return all(isinstance(x, Load) or not x.free for y in nest.stores for x in y.values)

    def written(nest: Nest) -> list[Nest]:
        is_short = nest.grid and nest.regions.trips(-1) <= _LONGEST_SCALAR_RUN
        return unroll(nest, []) if is_short else [nest]

    if any(x.regions.axes and not is_copy(x) for each in pieces for x in each):
        return pieces
    return [[y for x in each for y in written(x)] for each in pieces]


class _Loops:
    def __init__(self, r: Recurrence, schedule: RecurrenceSchedule, p: ProgramBuilder) -> None:
        self.r, self.p, self.width = r, p, schedule.lanes
        nests = nests_of(r.program.body)
        b = self.b = builder_of(nests[0].stores[0].offset)
        extents, width = [each.extent for each in r.lanes], self.width
        self.lane, block = b.new_axis(width), b.new_axis(ceil_div(math.prod(extents), width))
        flat = b.cap(block * width, math.prod(extents) - width) + self.lane
        others = [(each, b.new_axis(each.extent)) for each in r.batches if each not in r.lanes]
        self.tasks = (*(axis for _, axis in others), block)
        self.positions = [*others, *zip(r.lanes, unflatten_index(flat, extents), strict=True)]
        nests = [self._in_task(nest, n) for n, nest in enumerate(nests)]
        self.staging = Staging(self.lane, self.tasks)
        if r.lanes and isinstance(r.target, VectorTarget):
            repeated = set(map(id, in_loop(r.program)))
            pairs = zip(nests_of(r.program.body), nests, strict=True)
            inside = [new for old, new in pairs if id(old) in repeated]
            room = r.target.cached_bytes // 2
            self.staging.plan(r.program, inside, steps_of(r.program.body), room, p)
        # Rolled nests over lanes run well enough, and a long body would be slow to compile.
        is_long = sum(unrolled_size(nest, [self.lane]) for nest in nests) > _MOST_VECTORS
        stays_rolled = r.batches and isinstance(r.target, VectorTarget) and is_long
        pieces = [[nest] if stays_rolled else self._unrolled(nest) for nest in nests]
        pieces = pieces if r.batches else _with_scalar_copies(pieces)
        self.pieces = iter(pieces)
        self.places: dict[tuple[int, int | None], int] = {}
        """The new local for an old one, or for one element of it."""
        everywhere = (access for each in pieces for nest in each for access in accesses(nest))
        self.indexed = {n for n, offset in everywhere if n < 0 and not self._is_fixed(n, offset)}

    def _in_task(self, nest: Nest, place: int) -> Nest:
        """With a task's own lanes, and with local offsets that count a lane's own elements."""
        own = {axis: at for batch, at in self.positions if (axis := batch.axes[place])}
        across = [batch.axes[place] for batch in self.r.lanes]

        def compact(buffer: int, offset: Value) -> Value:
            steps = [(x.strides.get(buffer, 0), x.extent) for x in self.r.batches]
            if buffer >= 0 or not any(step for step, _ in steps):
                return offset
            (offset,) = substitute([offset], dict.fromkeys(own, self.b.index(0)))
            for step, extent in sorted(steps, reverse=True):
                offset = offset // (step * extent) * step + offset % step if step else offset
            return offset * self._lanes(buffer).extent + self._lanes(buffer)

        def new_axes(axes: Index) -> Index:
            kept = (self.lane if x in across else x for x in axes if x in across or x not in own)
            return tuple(dict.fromkeys(kept))

        nest = substitute_nest(nest, {}, rule=moving(lambda n, offset: (n, compact(n, offset))))
        stores = [
            Store(x.buffer, compact(x.buffer, x.offset + n), (value,), x.mask)
            for x in nest.stores
            for n, value in enumerate(x.values)
        ]
        return substitute_nest(Nest(nest.grid, stores, nest.serial), own, new_axes)

    def _lanes(self, buffer: int) -> Value:
        is_batched = any(batch.strides.get(buffer) for batch in self.r.lanes)
        return self.lane if is_batched else self.b.index(0)

    def _unrolled(self, nest: Nest) -> list[Nest]:
        target, kept, most = self.r.target, [self.lane], MOST_UNROLLED
        if isinstance(target, VectorTarget) and self.lane not in nest.grid:
            nest = simplify_axes(nest)
            costs = VectorCosts(nest, target)
            rolled = min(map(costs.instructions, (*nest.grid, None)))
            kept, most = _vector_axes(costs), min(_MOST_SCALARS, int(_MOST_GROWTH * (rolled + 8)))
            if not kept and any(axis.extent > _LONGEST_SCALAR_RUN for axis in nest.regions.axes):
                return [nest]
        if only(Scan, nest.values) or unrolled_size(nest, kept) > most:
            return [nest]
        return unroll(nest, kept)

    def _is_fixed(self, buffer: int, offset: Value) -> bool:
        element = offset - self._lanes(buffer)
        return element.low == element.high

    def _place(self, buffer: int, offset: Value) -> tuple[int, Value]:
        if buffer >= 0:
            return buffer, offset
        (dtype, size), lanes = self.r.program.buffer(buffer), self._lanes(buffer)
        element = None if buffer in self.indexed else offset.low
        if (buffer, element) not in self.places:
            size //= math.prod(x.extent for x in self.r.batches if x.strides.get(buffer))
            self.places[buffer, element] = self.p.local(
                dtype, lanes.extent * (size if element is None else 1)
            )
        return self.places[buffer, element], offset if element is None else lanes

    def _is_variable(self, buffer: int) -> bool:
        return buffer < 0 and buffer not in self.indexed

    def _moved(self, x: Value) -> Value:
        """A variable is always read and written whole, so there a mask becomes a select."""
        if not isinstance(x, Load):
            return x
        if staged := self.staging.staged(x):
            return staged
        buffer, offset = self._place(x.buffer, x.offset)
        if self._is_variable(x.buffer):
            whole = self.b.load(buffer, x.dtype, offset, pinned=x.pinned)
            return x.mask.where(whole, 0) if x.mask else whole
        return self.b.load(buffer, x.dtype, offset, x.mask, x.pinned)

    def _compute(self, nest: Nest) -> None:
        nest, stores = substitute_nest(nest, {}, rule=self._moved), []
        for old, offset, (value,), mask in nest.stores:
            buffer, offset = self._place(old, offset)
            if mask and self._is_variable(old):
                kept = self.b.load(buffer, value.dtype, offset, pinned=nest.serial)
                value, mask = mask.where(value, kept), None
            stores.append(Store(buffer, offset, (value,), mask))
        nest, target = Nest(nest.grid, stores, nest.serial), self.r.target
        if isinstance(target, VectorTarget):
            vector_loops.add_nest(
                self.p, nest, target, self.lane if self.lane in nest.grid else None
            )
        else:
            thread_tiles.add_nest(self.p, nest, Block(self.lane, power_of_two_above(self.width)))

    def body(self, statements: Sequence[Statement], is_outermost: bool = False) -> list[Statement]:
        with self.p.inside([]) as written:
            for s in statements:
                if isinstance(s, Compute):
                    for nest in next(self.pieces):
                        self._compute(nest)
                    continue
                s = with_bodies(s, [self.body(each) for each in bodies_of(s)])
                if isinstance(s, (While, If)):
                    s = dataclasses.replace(
                        s, condition=substitute([s.condition], {}, rule=self._moved)[0]
                    )
                if isinstance(self.r.target, VectorTarget):
                    s = polling(s, is_wanted=is_outermost)
                self.p.add(s)
        return written


def build(r: Recurrence, schedule: RecurrenceSchedule, p: ProgramBuilder) -> None:
    loops = _Loops(r, schedule, p)
    p.program.warps = (
        0 if isinstance(r.target, VectorTarget) else ceil_div(schedule.lanes, r.target.lanes)
    )
    with p.parallel(loops.tasks):
        for nest in loops.staging.fills(r.program):
            assert isinstance(r.target, VectorTarget)
            vector_loops.add_nest(p, nest, r.target)
        p.extend(loops.body(r.program.body, is_outermost=True))
