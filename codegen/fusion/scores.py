"""Finds score regions: large products of shallow factors, of which only sums are wanted.

Attention's scores are such an array, and so is all that its gradient makes from them. A region is
found by dataflow alone. It has the products, everything made from them element by element, and the
reductions and products that use those up.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.families.shared.attention.pattern import WIDEST_HEAD
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.reduction import monoid
from jax_kiln.hlo.shape import picked, placed

Users = dict[Instruction, list[Instruction]]


class Run(NamedTuple):
    """Part of a dimension, as steps through the elements of the region's first product."""

    size: int
    stride: int


Dimensions = tuple[tuple[Run, ...], ...]


class Consumer(NamedTuple):
    instruction: Instruction
    side: int
    """Which operand is the scores."""
    dimensions: Dimensions
    """Those of the scores."""
    folded: tuple[int, ...]

    @property
    def direction(self) -> int:
        """Equal for consumers that sum over the same elements: the distance across one sum."""
        return sum((n - 1) * step for dim in self.folded for n, step in self.dimensions[dim])


@dataclasses.dataclass(eq=False)
class ScoreRegion:
    scores: dict[Instruction, Dimensions]
    consumers: list[Consumer]


def _reshaped(dimensions: Dimensions, dims: Sequence[int]) -> Dimensions | None:
    """None if the new dimensions would cut a run unevenly."""
    runs: list[Run] = []
    for run in (run for dimension in dimensions for run in dimension):
        if runs and runs[-1].stride == run.size * run.stride:
            run = Run(runs.pop().size * run.size, run.stride)
        runs.append(run)
    result = []
    for size in reversed(dims):
        taken: list[Run] = []
        while size > 1:
            run = runs.pop()
            if (part := math.gcd(size, run.size)) not in (size, run.size):
                return None
            runs += [Run(run.size // part, run.stride * part)] * (part < run.size)
            taken.insert(0, Run(part, run.stride))
            size //= part
        result.append(tuple(taken))
    return tuple(reversed(result))


def _is_step(x: Instruction) -> bool:
    return OPS[x.opcode].category is Category.ELEMENTWISE or x.opcode in ("reshape", "transpose")


def across(step: Instruction, dimensions: Dimensions, is_forward: bool) -> Dimensions | None:
    """The dimensions on a step's other side."""
    if step.opcode == "transpose":
        return (picked if is_forward else placed)(dimensions, step["dimensions"])
    if step.opcode == "reshape":
        return _reshaped(dimensions, (step if is_forward else step.operands[0]).dims)
    return dimensions


def _is_product(x: Instruction, target: Target) -> bool:
    if x.opcode != "dot" or x.dtype.wide is not F32 or not target.is_tiled(x):
        return False
    depth = math.prod(picked(x.operands[0].dims, x["numbers"][0]))
    return depth <= WIDEST_HEAD and all(each.shape.size <= x.shape.size for each in x.operands)


def _consumer(
    x: Instruction, scores: dict[Instruction, Dimensions], target: Target
) -> Consumer | None:
    sides = [n for n, operand in enumerate(x.operands) if operand in scores]
    if len(sides) != 1:
        return None
    dimensions = scores[x.operands[sides[0]]]
    if x.opcode == "reduce" and monoid(x.called[0]):
        return Consumer(x, 0, dimensions, x["dimensions"])
    if x.opcode == "dot" and x.dtype.wide is F32 and target.is_tiled(x):
        return Consumer(x, sides[0], dimensions, x["numbers"][sides[0]])
    return None


def _grow(
    first: Instruction, derived: set[Instruction], users: Users
) -> dict[Instruction, Dimensions | None]:
    """All of `derived` that is connected to `first`."""
    strides = first.shape.strides
    start = tuple((Run(*each),) * (each[0] > 1) for each in zip(first.dims, strides, strict=True))
    found: dict[Instruction, Dimensions | None] = {first: start}
    pending = [first]
    while pending:
        x = pending.pop()
        neighbours = [(user, user, True) for user in users[x] if _is_step(user)]
        neighbours += [(each, x, False) for each in x.operands if _is_step(x) and each in derived]
        for other, step, is_forward in neighbours:
            if other not in found:
                found[other] = (known := found[x]) and across(step, known, is_forward)
                pending.append(other)
    return found


def find_regions(computation: Computation, users: Users, target: Target) -> Iterator[ScoreRegion]:
    """Those with a statistic of the scores, such as a softmax has, and a product that uses them."""
    derived: set[Instruction] = set()
    for x in computation.instructions:
        if _is_product(x, target) or (_is_step(x) and not derived.isdisjoint(x.operands)):
            derived.add(x)
    seen: set[Instruction] = set()
    for first in (x for x in computation.instructions if x in derived and x not in seen):
        seen.update(found := _grow(first, derived, users))
        scores = {x: dimensions for x, dimensions in found.items() if dimensions and not x.after}
        if len(scores) < len(found) or computation.root in scores:
            continue
        others = dict.fromkeys(user for x in scores for user in users[x] if not _is_step(user))
        consumers = [
            each for x in others if x not in scores and (each := _consumer(x, scores, target))
        ]
        kinds = {each.instruction.opcode for each in consumers if not each.instruction.after}
        if len(consumers) == len(others) and kinds == {"dot", "reduce"}:
            yield ScoreRegion(scores, consumers)
