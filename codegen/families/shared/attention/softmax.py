"""Recognises totals that are a softmax and its weighted sums, which one pass can find together."""

import math
from collections.abc import Container
from typing import NamedTuple

from jax_kiln.codegen.families.shared.attention.pattern import Attention, Total, down_to_results
from jax_kiln.codegen.kernel.values import Constant, Convert, Primitive
from jax_kiln.hlo.dtypes import BF16, F16, F32, F64, DType
from jax_kiln.hlo.maths import exponential
from jax_kiln.hlo.scalar import Opcode, Value


class Softmax(NamedTuple):
    top: Total
    """The greatest score."""
    weight: Total
    """The sum of exp(score - top)."""
    means: list[tuple[Total, bool]]
    """Products with those powers, and whether each has them divided by `weight`."""


def opcode_of(total: Total) -> Opcode | None:
    """That of its fold, if one primitive is all there is to it."""
    (step,), formals = total.fold.combiner.results, total.fold.combiner.formals
    return step.opcode if isinstance(step, Primitive) and set(step.args) == set(formals) else None


def _plain(x: Value, types: Container[DType]) -> Value:
    """Without conversions between `types`, and without a maximum with minus infinity."""
    match x:
        case Convert(args=(inner,)) if inner.dtype in types and x.dtype in types:
            return _plain(inner, types)
        case Primitive(opcode="max", args=(inner, Constant(literal=least))) if least == -math.inf:
            return _plain(inner, types)
        case Primitive(opcode="add", args=(inner, Constant(literal=0))):
            return _plain(inner, types)
    return x


def _unrounded(x: Value) -> Value:
    """For a weight or its exponent, whose rounding changes the result by no more than itself."""
    return _plain(x, (F16, BF16, F32, F64))


def _operands(x: Value, opcode: Opcode) -> list[Value]:
    x = _unrounded(x)
    return list(map(_unrounded, x.args)) if isinstance(x, Primitive) and x.opcode == opcode else []


def _lowers_by_top(x: Value, top: Total) -> bool:
    """Whether `x` is each score less the greatest, with neither of the two rounded on the way."""
    match _unrounded(x):
        case Primitive(opcode="sub", args=(score, greatest)) if score is top.summand:
            narrow = score.args[0].dtype if isinstance(score, Convert) else F32
            return _plain(greatest, (F32, narrow)) is top.result
    return False


def _is_divided(x: Value, powers: Value, weight: Value) -> bool:
    if _operands(x, "div") == [powers, weight]:
        return True
    factors = _operands(x, "mul")
    return powers in factors and any(_operands(y, "div") == [y.like(1), weight] for y in factors)


def find_softmax(a: Attention) -> Softmax | None:
    statistics = [total for total in a.totals if not total.factor]
    if list(map(opcode_of, statistics)) != ["max", "add"]:
        return None
    top, weight = statistics
    powers = _unrounded(weight.summand)
    candidates = (x for x in down_to_results([powers]) if x.dtype is F32)
    if not any(_lowers_by_top(x, top) and exponential.exp(x) is powers for x in candidates):
        return None
    means = []
    for total in (each for each in a.totals if each.factor):
        is_divided = _is_divided(total.summand, powers, weight.result)
        if not is_divided and _unrounded(total.summand) is not powers:
            return None
        means.append((total, is_divided))
    return Softmax(top, weight, means)
