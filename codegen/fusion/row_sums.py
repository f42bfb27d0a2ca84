"""Finds the sum that a softmax's gradient needs for each row, without a pass over the scores.

That is the sum over j of w[i, j] * (g[i] . v[j]). It equals g[i] . (w @ v)[i], and the forward pass
has that product already.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.codegen.fusion.score_kernels import tail_of
from jax_kiln.codegen.fusion.scores import Consumer, Dimensions, Run, ScoreRegion, Users, across
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import BF16, F16, F32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.reduction import monoid
from jax_kiln.hlo.shape import Shape, picked, placed

_MOST_STEPS = 64  # Into one product. Repeated squaring would make it exponential.


class _Named(NamedTuple):
    """An array, and the runs that say which score or feature each of its elements belongs to."""

    array: Instruction
    dimensions: Dimensions

    def runs(self) -> tuple[list[int], list[int]]:
        """Their sizes, and their order from the outermost."""
        runs = [run for dimension in self.dimensions for run in dimension]
        return [run.size for run in runs], sorted(range(len(runs)), key=lambda n: -runs[n].stride)

    def flat(self, b: Builder) -> Instruction:
        """In f32, and in one order however the array is laid out."""
        sizes, order = self.runs()
        turned = b.transpose(b.reshape(b.convert(self.array, F32), sizes), order)
        return b.reshape(turned, (turned.shape.size,))


class _Factors:
    """A consumer's scores as a product. It looks through roundings to 16 bits."""

    def __init__(self, region: ScoreRegion, consumer: Consumer) -> None:
        self.folded = [run for dim in consumer.folded for run in consumer.dimensions[dim]]
        self.of_scores = collections.Counter[_Named]()
        self.of_rows: list[tuple[str, _Named]] = []
        """Broadcasts that stay the same along each sum, and whether they multiply or divide."""
        self.is_negated = False
        pending = [_Named(consumer.instruction.operands[consumer.side], consumer.dimensions)]
        for _ in range(_MOST_STEPS):
            pending += self._parts(region, pending.pop()) if pending else ()
        self.of_scores.update(pending)

    def _parts(self, region: ScoreRegion, factor: _Named) -> Sequence[_Named]:
        x, dimensions = factor
        parts = [_Named(y, region.scores.get(y, dimensions)) for y in x.operands]
        match x.opcode if x in region.scores else None:
            case "reshape" | "transpose" | "multiply":
                return parts
            case "negate":
                self.is_negated = not self.is_negated
                return parts
            case "convert" if {x.dtype, x.operands[0].dtype} <= {F32, BF16, F16}:
                return parts
            case "select" if splat_value(x.operands[2]) == 0:
                return parts[:2]
            case "divide" if self._is_of_rows(parts[1]):
                self.of_rows.append(("divide", parts[1]))
                return parts[:1]
        if self._is_of_rows(factor):
            self.of_rows.append(("multiply", factor))
        else:
            self.of_scores[factor] += 1
        return ()

    def is_kept(self, dimension: Sequence[Run]) -> bool:
        return all(
            x.stride >= y.size * y.stride or y.stride >= x.size * x.stride
            for x in dimension
            for y in self.folded
        )

    def count_kept(self, dimensions: Dimensions) -> int:
        return math.prod(run.size for each in filter(self.is_kept, dimensions) for run in each)

    def _is_of_rows(self, factor: _Named) -> bool:
        x, dimensions = factor
        if x.opcode != "broadcast" or not x.dtype.is_float:
            return False
        rows = x.shape.size // math.prod(run.size for run in self.folded)
        varying = picked(dimensions, x["dimensions"])
        return self.count_kept(dimensions) == rows and all(map(self.is_kept, varying))

    def for_each_row(self, b: Builder, factor: _Named) -> Instruction:
        x, dimensions = factor
        kept = [dim for dim, each in enumerate(dimensions) if self.is_kept(each)]
        rows = b.broadcast(x.operands[0], picked(x.dims, kept), map(kept.index, x["dimensions"]))
        return _Named(rows, picked(dimensions, kept)).flat(b)


def _scaled(dimensions: Dimensions, factor: int) -> Dimensions:
    """With room for so many features inside each score."""
    return tuple(tuple(Run(n, step * factor) for n, step in each) for each in dimensions)


def _of_operand(dot: Instruction, side: int, scores: Dimensions) -> Dimensions:
    """The runs of a factor of the scores. Its features are innermost."""
    numbers, x = dot["numbers"], dot.operands[side]
    batch, free, inner = numbers.roles(side, x.shape.rank)
    depth = Shape(F32, picked(x.dims, inner))
    features = [
        (Run(*each),) * (each[0] > 1) for each in zip(depth.dims, depth.strides, strict=True)
    ]
    scores, start = _scaled(scores, depth.size), len(scores) - len(free) if side else len(batch)
    own = (*scores[: len(batch)], *scores[start : start + len(free)], *features)
    return placed(own, batch + free + inner)


def _weighted_sum(
    weighing: Consumer, values: Dimensions, depth: int, users: Users
) -> _Named | None:
    """The product's result as it is stored, if it pairs the weights with `values` by their runs."""
    x, side, weights = weighing.instruction, weighing.side, _scaled(weighing.dimensions, depth)
    batch, rows, inner = x["numbers"].roles(side, len(weights))
    own_batch, features, own_inner = x["numbers"].roles(1 - side, len(values))
    if picked(weights, batch + inner) != picked(values, own_batch + own_inner):
        return None
    free = picked(weights, rows), picked(values, features)
    result = _Named(x, picked(weights, batch) + free[side] + free[1 - side])
    for step in tail_of(x, users)[1:]:
        dimensions = across(step, result.dimensions, is_forward=True)
        if not dimensions or step.dtype not in (F32, BF16, F16):
            break
        result = _Named(step, dimensions)
    return result


class RowSum(NamedTuple):
    total: Consumer
    factors: _Factors
    product: _Named
    """Of `g` and `v`."""
    side: int
    """That of `g`."""
    result: _Named
    divisors: list[_Named]
    """What the forward pass has divided its weights by."""
    is_negated: bool

    def from_result(self, b: Builder) -> Instruction:
        x, (dot, dimensions), side = self.total.instruction, self.product, self.side
        g = _Named(dot.operands[side], _of_operand(dot, side, dimensions))
        terms = b.apply("multiply", g.flat(b), self.result.flat(b))
        sums = b.sum(b.reshape(terms, (x.shape.size, terms.shape.size // x.shape.size)), [1])
        for opcode, factor in [*(("multiply", y) for y in self.divisors), *self.factors.of_rows]:
            sums = b.apply(opcode, sums, self.factors.for_each_row(b, factor))
        sums = b.apply("negate", sums) if self.is_negated else sums
        kept = (
            each for dim, each in enumerate(self.total.dimensions) if dim not in self.total.folded
        )
        sizes, order = _Named(x, tuple(kept)).runs()
        apart = b.transpose(b.reshape(sums, picked(sizes, order)), placed(range(len(order)), order))
        return b.apply("add", b.convert(b.reshape(apart, x.dims), x.dtype), x.operands[1])


def _row_sum(
    region: ScoreRegion, total: Consumer, weighing: Consumer, users: Users
) -> RowSum | None:
    factors, weights = _Factors(region, total), _Factors(region, weighing)
    extra = list((factors.of_scores - weights.of_scores).elements())
    is_alike = len(extra) == 1 and not weights.of_scores - factors.of_scores
    if not is_alike or any(opcode != "divide" for opcode, _ in weights.of_rows):
        return None
    ((dot, dimensions),), v = extra, weighing.instruction.operands[1 - weighing.side]
    if dot.opcode != "dot" or dot not in region.scores or dot.operands.count(v) != 1:
        return None
    side = dot.operands.index(v)
    depth = math.prod(picked(v.dims, dot["numbers"][side]))
    size = total.instruction.shape.size * depth
    if not dot.operands[1 - side].shape.size == weighing.instruction.shape.size == size:
        return None
    result = _weighted_sum(weighing, _of_operand(dot, side, dimensions), depth, users)
    divisors = [factor for _, factor in weights.of_rows]
    is_negated = factors.is_negated != weights.is_negated
    return result and RowSum(total, factors, extra[0], 1 - side, result, divisors, is_negated)


def row_sums(
    region: ScoreRegion, users: Users, places: Mapping[Instruction, int]
) -> Iterator[RowSum]:
    """Those whose forward result comes before them. `places` numbers the instructions."""
    products = [x for x in region.consumers if x.instruction.opcode == "dot"]
    for total in region.consumers:
        if total in products or monoid(total.instruction.called[0]) != "add":
            continue
        for weighing in (x for x in products if x.direction == total.direction):
            found = _row_sum(region, total, weighing, users)
            if found and places[found.result.array] < places[total.instruction]:
                yield found
