"""Prices a nest on a CPU, with each value in the loop and the vectors that its tiling gives it.

A loop's body takes the longest of three times: that of its instructions, that of its longest
dependence chain, as far as later steps cannot hide it, and that of what one step hands to the next.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.latencies import is_division, latency, longest_chain
from jax_kiln.codegen.cost.vectors import WIDEST_SHUFFLED_STRIDE, table_registers
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.values import (
    Accumulation,
    Bitcast,
    Dot,
    Library,
    Load,
    Rarely,
    Reduce,
    Result,
    Scan,
    ToIndex,
    in_order,
    mask_of,
    reachable,
    stride,
)
from jax_kiln.codegen.loops.ir import Block, Tiling
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.dtypes import INDEX, PRED, DType
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

_LIBRARY_CALL = 40  # Instructions, for each lane.
_TRANSPOSED_BYTES = 32  # A square is transposed in vectors of this size.
_MASKING = 4  # Loads' worth, with the making of the mask.
_LOOP_CYCLES = 1.5


class Price(NamedTuple):
    instructions: float
    cycles: float


@dataclasses.dataclass(slots=True)
class _Body:
    """What one step of a loop does, apart from the loops inside it."""

    axis: int
    """As a mask."""
    runs: float
    block: Block | None
    is_loop: bool = False
    vectors: float = 0
    scalars: float = 0
    divisions: float = 0
    loads: float = 0
    stores: float = 0
    gathered: float = 0
    carried: float = 0
    """Cycles from one step's totals to the next one's."""
    ready: dict[Value, float] = dataclasses.field(default_factory=dict)
    """The cycle at which each value is."""

    def width(self, free: int) -> int:
        return self.block.size if self.block and free & self.block.axis.free else 1

    def stride(self, offset: Value) -> int | None:
        return stride(offset, self.block.axis) if self.block else 0

    def compute(self, count: float, width: int) -> None:
        if width > 1:
            self.vectors += count
        else:
            self.scalars += count

    def price(self, target: VectorTarget, stages: int) -> Price:
        core = target.core
        count = self.vectors + self.scalars + self.loads + self.stores + self.gathered
        arithmetic = self.vectors * core.vector_cycles + self.scalars * core.scalar_cycles
        arithmetic = max(arithmetic, self.divisions * core.division_cycles)
        moving = (self.loads + 2 * self.stores) * core.load_cycles
        moving += self.gathered * core.gather_cycles
        issuing = math.hypot(arithmetic + self.is_loop * _LOOP_CYCLES, moving)
        chain = max(self.ready.values(), default=0) * count / (count + stages * core.window)
        return Price(self.runs * count, self.runs * max(issuing, chain, self.carried))


def _home(free: int, loops: Sequence[_Body]) -> _Body:
    for each in reversed(loops):
        if each.axis & free:
            return each
    return loops[0]


def _operations(fold: Accumulation) -> int:
    return sum(bool(x.args) for x in reachable(fold.combiner.results))


class _Placer:
    """Follows what a back end does: each value goes into the outermost loop that it can live in."""

    def __init__(self, nest: Nest, tiling: Tiling, target: VectorTarget) -> None:
        self.nest, self.tiling, self.target = nest, tiling, target
        self._transposed = dict(tiling.transposed)
        self._is_staged_yet = dict.fromkeys(dict(tiling.staged), False)
        block = tiling.blocks[0] if tiling.blocks else None
        self.bodies = [_Body(0, 1, block)]
        loops = self._opened(self.bodies, tiling.order, block)
        self._place(nest.roots, loops, is_in_fold=False)
        for store in nest.stores:
            self._store(store, loops)

    def _opened(
        self, loops: Sequence[_Body], axes: Iterable[Value], block: Block | None, times: int = 1
    ) -> list[_Body]:
        loops, runs = list(loops), loops[-1].runs * times
        for axis in axes:
            steps = ceil_div(axis.extent, block.size if block and block.axis is axis else 1)
            loops.append(_Body(axis.free, runs := runs * steps, block, steps > 1))
            self.bodies.append(loops[-1])
        return loops

    def _registers(self, dtype: DType, width: int) -> int:
        itemsize = 4 if dtype is INDEX or dtype is PRED else dtype.itemsize
        return ceil_div(width * itemsize, 4 * self.target.lanes)

    def _place(self, roots: Iterable[Value], loops: list[_Body], is_in_fold: bool) -> None:
        seen, reloaded, staged = set(roots), set(), self._is_staged_yet
        pending = list(seen)
        while pending:
            if (x := pending.pop()) in staged:
                if staged[x] or not is_in_fold:
                    reloaded.add(x)
                    continue
                staged[x] = True
            if not isinstance(x, Reduce):
                args = (x.args[0], *x.args[1].args, x.args[2]) if isinstance(x, Rarely) else x.args
                pending += [arg for arg in args if arg not in seen]
                seen.update(args)
        homes = {free: _home(free, loops) for free in {x.free for x in seen}}
        for x in sorted(seen, key=in_order):
            ready = (body := homes[x.free]).ready
            if x.args and x not in ready:
                ready[x] = latency(x) + max([ready.get(arg, 0) for arg in x.args])
                if x in reloaded:
                    body.loads += self._registers(x.dtype, body.width(x.free))
                elif isinstance(x, Reduce):
                    self._reduce(x, loops[: [each is body for each in loops].index(True) + 1])
                else:
                    self._value(x, body)

    def _value(self, x: Value, body: _Body) -> None:
        width = body.width(x.free)
        if isinstance(x, Load):
            self._load(x, body, width)
        elif isinstance(x, Scan):
            self._scan(x, body, width)
        elif isinstance(x, Library):
            body.scalars += _LIBRARY_CALL * width
        elif x.dtype is INDEX:  # Scalar ones mostly become part of an address.
            if width > 1 and not isinstance(x, ToIndex) and body.stride(x) is None:
                body.vectors += self._registers(INDEX, width)
        elif not isinstance(x, (Result, Bitcast)):
            count = self._registers(x.args[-1].dtype if x.dtype is PRED else x.dtype, width)
            body.compute(count, width)
            if is_division(x):
                body.divisions += count if x.dtype.is_float else width

    def _load(self, x: Load, body: _Body, width: int) -> None:
        count, step = self._registers(x.dtype, width), body.stride(x.offset) if width > 1 else 0
        if x in self._transposed:
            pieces = ceil_div(width * x.dtype.itemsize, _TRANSPOSED_BYTES)
            body.loads += 2 * pieces + count
            body.vectors += 2 * pieces
            body.stores += pieces
        elif step is not None and abs(step) <= 1:
            body.loads += count * (_MASKING if x.mask and width > 1 else 1)
        elif step is not None and abs(step) <= WIDEST_SHUFFLED_STRIDE:
            body.vectors += 2 * count * abs(step)
        elif step is not None:
            body.loads += 2 * width
        elif body.block and (table := table_registers(x, body.block.axis, width, self.target)):
            body.vectors += count * table
        else:
            body.gathered += width

    def _store(self, store: Store, loops: Sequence[_Body]) -> None:
        body = _home(free := mask_of(store.inputs()), loops)
        width, parts = body.width(free), len(store.values)
        count = self._registers(store.values[0].dtype, width)
        if width > 1 and body.stride(store.offset) != parts:
            count = width
        elif width > 1 and parts > 1:
            body.vectors += 2 * count * parts
        body.stores += count * parts

    def _scan(self, scan: Scan, body: _Body, width: int) -> None:
        is_in_lanes = width > 1 and body.block and body.block.axis in scan.axes
        rounds = 2 * width.bit_length() if is_in_lanes else 1
        body.compute(rounds * _operations(scan) * self._registers(scan.args[0].dtype, width), width)
        body.carried += longest_chain(scan.combiner.results) * (2 if is_in_lanes else 1)

    def _reduce(self, wanted: Reduce, loops: list[_Body]) -> None:
        """One loop does it and its siblings."""
        folds, outer = self.nest.regions.siblings[wanted], loops[-1]
        rows, own = outer.width(wanted.free), dict(self.tiling.fold_blocks).get(folds[0])
        is_across = rows > 1 and folds[0] not in self.tiling.by_lane
        block, turns = (outer.block, 1) if is_across else (own, rows)
        axes = sorted(wanted.axes, key=lambda axis: bool(block and axis is block.axis))
        loops = self._opened(loops, axes, block, turns)
        inner, width = loops[-1], block.size if block else 1
        # The processor starts on the next sum before a short one ends.
        exposed = min(inner.runs / outer.runs / turns * 4 / self.target.core.window, 1)
        for fold in folds:
            outer.ready.setdefault(fold, 0)
            count = 1 if isinstance(fold, Dot) else _operations(fold)
            inner.compute(count * self._registers(fold.args[0].dtype, width), width)
            waiting = longest_chain(fold.combiner.results) * exposed / min(turns, 4)
            inner.carried = max(inner.carried, waiting)
            if own and not is_across:
                outer.vectors += count * max(turns, width.bit_length())
        self._place([arg for fold in folds for arg in fold.args], loops, is_in_fold=True)


def nest_price(nest: Nest, tiling: Tiling, target: VectorTarget) -> Price:
    """Of all its tasks together."""
    bodies, stages = _Placer(nest, tiling, target).bodies, len(tiling.fissions) + 1
    return Price(*map(sum, zip(*(each.price(target, stages) for each in bodies), strict=True)))
