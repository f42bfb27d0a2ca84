"""What one task of attention holds, and the statements that every way of summing needs."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_kiln.codegen.families.shared.attention.pattern import Attention, Score, Total
from jax_kiln.codegen.families.shared.attention.schedule import AttentionSchedule
from jax_kiln.codegen.families.shared.tiles import TileWriter
from jax_kiln.codegen.kernel.blocks import cut_at, flattened
from jax_kiln.codegen.kernel.substitution import substitute
from jax_kiln.codegen.kernel.values import Dot, Library, Load
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.hlo.dtypes import F32, PRED, S32
from jax_kiln.hlo.scalar import Value

LOG2_E = 1 / math.log(2)


class BlockRange(NamedTuple):
    """Blocks of positions, from `start` up to `stop`."""

    start: Load
    stop: Load


def _with_rough_exp(x: Value) -> Value:
    """The product's rounding is no more than the argument has been through already."""
    if isinstance(x, Library) and x.function == "exp":
        return x.builder.apply("rough_exp2", x.args[0] * LOG2_E)
    return x


class Task(TileWriter):
    """A block of rows. `step` counts the blocks of positions, and `column` runs within one."""

    def __init__(self, a: Attention, schedule: AttentionSchedule, p: ProgramBuilder) -> None:
        rows = cut_at((a.row,), 0, schedule.rows)
        columns = cut_at(a.positions[-1:], 0, schedule.positions)
        super().__init__(p, a.target, *rows.inner)
        self.attention, self.axes = a, (*a.batch, *rows.outer)
        (self.step,), (self.column,) = columns.outer, columns.inner
        self.is_new = self.builder.within(self.column - columns.overlap, schedule.positions)
        """The last block steps back to overlap the one before."""
        self.peels_clear_blocks = schedule.peels
        self.visited: Sequence[Value] = ()
        """The first step and the one after the last, while some blocks are skipped."""
        self.clear: Sequence[Value] = ()
        """The same, for a run of those in which nothing overlaps and `when_clear` holds."""
        self.when_clear: dict[Value, Value] = {}
        if self.peels_clear_blocks and columns.overlap.high:
            self.clear = self._numbers(0, self.step.high)
        self.features = {x.result: flattened(x.features) for x in a.totals if x.factor}
        if not a.target.packs_factors:  # There a result may be made from two sums.
            first = {x.features: self.features[x.result] for x in a.totals if x.factor}
            self.features = {x.result: first[x.features] for x in a.totals if x.factor}
        self.sums = {x: self.tile(x.result.dtype, *self.columns_of(x), self.row) for x in a.totals}
        self.places: dict[Value, Value] = rows.positions | columns.positions
        """What each axis, and each value that is in a tile by now, has become."""
        self.places |= {total.result: tile for total, tile in self.sums.items()}
        self._row_factors: dict[Score, Load] = {}

    def columns_of(self, total: Total) -> tuple[Value, ...]:
        return self.features[total.result][:1] if total.factor else ()

    def placed(self, value: Value, more: Mapping[Value, Value] | None = None) -> Value:
        return substitute([value], {**self.places, **(more or {})}, rule=_with_rough_exp)[0]

    def anywhere_in_block(self, condition: Value) -> Value:
        placed = self.placed(condition)
        axes = (self.column,) if placed.free & self.column.free else ()
        return self.builder.total("or", placed, False, axes)

    def summand(self, total: Total) -> Value:
        return self.as_factors(total.summand, total.factor)[0] if total.factor else total.summand

    def _numbers(self, *numbers: int) -> list[Value]:
        return [self.builder.constant(number, S32) for number in numbers]

    @contextlib.contextmanager
    def steps(self, *span: Value, is_brief: bool = False) -> Iterator[None]:
        """A loop over the blocks of `span`, or else over all of them."""
        bounds = (self.builder.to_index(end, 0, self.step.extent) for end in span)
        with (
            self.p.loops(self.attention.positions[:-1]),
            self.p.loops((self.step,), *bounds, is_brief=is_brief),
        ):
            yield

    def blocks(self) -> Iterator[None]:
        """Goes through the visited blocks. The caller writes a body for each loop that it opens."""
        if not self.clear:
            with self.steps(*self.visited):
                yield
            return
        places, is_new = self.places, self.is_new
        self.places, self.is_new = places | self.when_clear, self.builder.constant(True, PRED)
        with self.steps(*self.clear):
            yield
        self.places, self.is_new = places, is_new
        start, stop = self.visited or self._numbers(0, self.step.extent)
        side = self.builder.new_axis(1 if start is self.clear[0] else 2)
        is_after = side.to(S32).eq(side.high)
        rest = is_after.where(self.clear[1], start), is_after.where(stop, self.clear[0])
        with self.p.loops((side,), is_brief=True), self.steps(*rest, is_brief=True):
            yield

    def copy_row_factors(self) -> None:
        for product in self.attention.products:
            of_row = self.placed(self.as_factors(product.of_row, product.of_position)[0])
            self._row_factors[product] = self.tile(of_row.dtype, product.depth, self.row)
            self.assign([(self._row_factors[product], of_row)], product.depth)

    def start(self, totals: Sequence[Total]) -> None:
        self.assign((self.sums[x], x.fold.inits[0]) for x in totals if not x.factor)
        for total in (x for x in totals if x.factor):
            self.assign([(self.sums[total], total.fold.inits[0])], *self.columns_of(total))

    def score(self, needed: Sequence[Value]) -> dict[Value, Value]:
        """Multiplies out this block of the products among `needed`, and returns their tiles."""
        tiles: dict[Value, Value] = {}
        for x in (x for x in self.attention.products if x.result in needed):
            tiles[x.result] = tile = self.tile(F32, self.column, self.row)
            of_position = self.placed(self.as_factors(x.of_row, x.of_position)[1])
            axes = self.column, x.depth
            self.multiply(tile, self._row_factors[x], of_position, axes, x.precision)
        return tiles

    def weigh(self, total: Total, weights: Load) -> None:
        """Adds this block of a product whose summands are in `weights`."""
        assert total.factor and isinstance(total.fold, Dot)
        feature, parts = self.features[total.result]
        factor = self.placed(self.as_factors(total.summand, total.factor)[1], parts)
        factors, axes = (weights, self.is_new.where(factor, 0)), (feature, self.column)
        self.multiply(self.sums[total], *factors, axes, total.fold.precision, adds=True)
