"""Long rows of odd length, on a GPU. Wide accesses must be aligned, and be masked as a whole.

So each row is peeled: its body is the whole words in it, and its edge the few elements at its ends.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.families.gpu.thread_tiles import LONGEST_RESIDENT_ROW
from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, fields_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import (
    Fold,
    Load,
    Reduce,
    only,
    stride,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Block
from jax_kiln.codegen.schedule.recipes import in_one_tile
from jax_kiln.codegen.schedule.thread_blocks import BlockWriter, Side, stores_in_block
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.dtypes import S32, S64
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div, power_of_two_above
from jax_kiln.support.records import record

_WORD_BYTES = 16
_SHORTEST_ROW = 2048
_FEWEST_ELEMENTS = 1 << 20  # With fewer, the launch takes longer than the loads.


class OddRows(NamedTuple):
    nest: Nest
    rows: Index
    column: Value
    unit: int
    """Elements in a word."""


@record
class PeeledSchedule:
    block: int
    warps: int


def match(nest: Nest, target: Target) -> OddRows | None:
    if not isinstance(target, TileTarget) or nest.serial:
        return None
    folds, axes = only(Fold, nest.values), nest.regions.axes
    if not axes or (column := axes[-1]).extent < _SHORTEST_ROW or volume(axes) < _FEWEST_ELEMENTS:
        return None
    if any(not isinstance(x, Reduce) or x.is_ordered or x.axes != (column,) for x in folds):
        return None
    accesses = [(x.offset, x.dtype) for x in only(Load, nest.values)]
    accesses += [(x.offset, x.values[0].dtype) for x in nest.stores]
    flat = flat_index(tuple(axes), builder_of(column))
    if any(
        at is not flat and at.free == flat.free and stride(at, column) != 1 for at, _ in accesses
    ):
        return None
    unit = max((_WORD_BYTES // dtype.itemsize for at, dtype in accesses if at is flat), default=1)
    return OddRows(nest, tuple(axes[:-1]), column, unit) if column.extent % unit else None


def schedules(o: OddRows) -> Iterator[PeeledSchedule]:
    is_resident = o.column in o.nest.grid and o.column.extent <= LONGEST_RESIDENT_ROW
    if o.nest.regions.of_fold and is_resident:
        size = power_of_two_above(o.column.extent - o.unit)
        yield PeeledSchedule(size, min(size // 512, 16))
    else:
        for size in (2048, 4096) if o.nest.regions.of_fold else (1024, 2048):
            yield PeeledSchedule(size, max(size // 512, 4))


class _Peeled:
    """The nest's stores, once over the axis `body` and once over the axis `edge`."""

    def __init__(self, o: OddRows) -> None:
        self.b, self.column, length = builder_of(o.column), o.column, o.column.extent
        row = flat_index(o.rows, self.b)
        head = row * (-length % o.unit) % o.unit
        spare = max(head.high, 2)  # An edge of one element would be no axis.
        self.body = self.b.new_axis((length - spare) // o.unit * o.unit)
        self.edge = self.b.new_axis(length - self.body.extent)
        number = self.edge.to(S64 if length >> 31 else S32)
        beside = (number < head.to(number.dtype)).where(number, number + self.body.extent)
        self.places = head + self.body, self.b.to_index(beside, 0, length - 1)
        # The same offset twice. Triton can see that the second is aligned.
        self.flat = row * length + head + self.body
        self.aligned = (row * length + o.unit - 1) // o.unit * o.unit + self.body
        self.totals: dict[Value, Value] = {}
        for fold in only(Reduce, o.nest.values):
            self._add_totals(fold)
        self.of_body, of_edge = (
            substitute_nest(o.nest, self.totals | {o.column: at}, rule=self._realigned).stores
            for at in self.places
        )
        self.of_edge = [
            x
            for x, old in zip(of_edge, o.nest.stores, strict=True)
            if old.offset.free & o.column.free
        ]

    def _realigned(self, x: Value) -> Value:
        return self.aligned if x is self.flat else x

    def _add_totals(self, fold: Reduce) -> None:
        parts: list[Value] = []
        for axis, at in zip((self.body, self.edge), self.places, strict=True):
            args = substitute(fold.args, self.totals | {self.column: at}, rule=self._realigned)
            part = self.b.fold(type(fold), args, (axis,), *fields_of(fold)[1:])
            parts += (self.b.result(part, n, x.dtype) for n, x in enumerate(fold.inits))
        totals = substitute(
            fold.combiner.results, dict(zip(fold.combiner.formals, parts, strict=True))
        )
        self.totals |= {self.b.result(fold, n, x.dtype): x for n, x in enumerate(totals)}


def build(o: OddRows, schedule: PeeledSchedule, p: ProgramBuilder) -> None:
    t, p.program.warps = _Peeled(o), schedule.warps
    if o.nest.regions.of_fold:
        sizes = {t.edge: power_of_two_above(t.edge.extent), t.body: schedule.block}
        blocks = {axis: Block(axis, size) for axis, size in sizes.items()}
        nest = Nest((*blocks,) if t.of_edge else (), t.of_body + t.of_edge)
        with p.parallel(o.rows):
            p.add(in_one_tile(nest, blocks))
        return
    w, chunk = BlockWriter(p), t.b.new_axis(ceil_div(t.body.extent, schedule.block))
    side = Side.of((t.body,), chunk, schedule.block)
    with p.parallel((*o.rows, chunk)):
        w.store(stores_in_block(Nest((), t.of_body), {}, side), side.within)
        with p.when(t.b.within(chunk, 1)):
            w.store(t.of_edge, t.edge)
