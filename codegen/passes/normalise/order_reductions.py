"""Prepares reductions whose reducers do not commute, and which must so take elements in order.

The reducer of `argmax` is one, since of two NaNs it keeps the left. Its own indices say which that
is, so it gets a form that commutes. Any other is left one dimension, whose parts are in order.
"""

import functools
import math

import numpy as np

from jax_kiln.codegen.analysis.reducers import are_equal, cases, commutes
from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.evaluator import evaluate
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops.reduction import inputs_and_inits, is_elementwise
from jax_kiln.hlo.shape import picked


def _first_extreme(direction: str, b: Builder, *args: Instruction) -> Instruction:
    """NaN beats any number, and of equals the lower index wins."""
    (x, i, y, j), both = args, functools.partial(b.apply, "and")
    either = functools.partial(b.apply, "or")
    is_nan = b.compare(x, "NE", x)
    wins = either(b.compare(x, direction, y), both(is_nan, b.compare(y, "EQ", y)))
    keeps = either(wins, both(b.compare(i, "LT", j), either(is_nan, b.compare(x, "EQ", y))))
    return b.tuple([b.select(keeps, x, y), b.select(keeps, i, j)])


def _agree(reducer: Computation, other: Computation) -> bool:
    """In all that can occur: a NaN on the left has the lower index."""
    if not (found := cases(reducer)):
        return False
    (x, i), (y, j) = found
    results = (evaluate(each, [x, i, y, j]) for each in (reducer, other))
    are_alike = np.all([are_equal(p, q, False) for p, q in zip(*results, strict=True)], axis=0)
    return bool((are_alike | ((x != x) & (y != y) & (i >= j))).all())


def _index_of_extreme(b: Builder, x: Instruction) -> Instruction | None:
    (reducer,), (inputs, inits) = x.called, inputs_and_inits(x)
    if len(inputs) != 2 or inputs[1].opcode != "iota" or not inputs[1].dtype.is_integer:
        return None
    dim, start = inputs[1]["dimension"], splat_value(inits[0])
    is_rising = x["dimensions"] == (dim,) and inputs[1].dims[dim] - 1 <= inputs[1].dtype.highest
    if not is_rising or start is None or start != start:
        return None
    shapes = [each.shape for each in reducer.parameters]
    forms = (functools.partial(_first_extreme, direction) for direction in ("GT", "LT"))
    candidates = (b.function("first_extreme", shapes, form) for form in forms)
    if not (chosen := next((each for each in candidates if _agree(reducer, each)), None)):
        return None
    return b.element(b.make("reduce", x.operands, called=[chosen], **x.attrs), 1)


def _along_one_dimension(b: Builder, x: Instruction) -> Instruction:
    (inputs, inits), reduced = inputs_and_inits(x), sorted(x["dimensions"])
    kept = [dim for dim in range(inputs[0].shape.rank) if dim not in reduced]
    dims = (math.prod(picked(inputs[0].dims, reduced)), *picked(inputs[0].dims, kept))
    rows = [b.reshape(b.transpose(each, reduced + kept), dims) for each in inputs]
    return b.make("reduce", [*rows, *inits], called=x.called, dimensions=(0,))


def _is_ordered(x: Instruction) -> bool:
    return x.opcode == "reduce" and is_elementwise(x.called[0]) and not commutes(x.called[0])


def order_reductions(module: Module) -> bool:
    def rule(b: Builder, x: Instruction) -> Instruction | None:
        if x.opcode == "get-tuple-element" and x["index"] == 1 and _is_ordered(x.operands[0]):
            return _index_of_extreme(b, x.operands[0])
        return _along_one_dimension(b, x) if _is_ordered(x) and x["dimensions"][1:] else None

    return rewrite_all(module, rule, ["reduce"])
