"""Ops of kiln's own that earlier releases wrote into optimised programs, as today's ops."""

import math
from collections.abc import Sequence
from typing import Any

from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Shape


def softmax_dot(
    b: Builder, given: Sequence[Instruction], shape: Shape, attrs: dict[str, Any]
) -> Instruction:
    """A dot whose operand number `side` first goes through a softmax, along what it contracts."""
    operands, side, numbers = list(given), attrs["side"], attrs["numbers"]
    scores, inner = b.convert(operands[side], shape.dtype.wide), numbers[side]
    kept = [dim for dim in range(scores.shape.rank) if dim not in inner]
    lowest, maximum = b.full(-math.inf, scores.dtype), b.binary_function("maximum", scores.dtype)
    top = b.make("reduce", [scores, lowest], called=[maximum], dimensions=inner)
    lowered = b.apply("subtract", scores, b.broadcast(top, scores.dims, kept))
    powers = b.apply("exponential", lowered)
    weights = b.apply("divide", powers, b.broadcast(b.sum(powers, inner), scores.dims, kept))
    operands[side] = b.convert(weights, operands[1 - side].dtype)
    return b.make("dot", operands, shape, numbers=numbers, precision=attrs["precision"])
