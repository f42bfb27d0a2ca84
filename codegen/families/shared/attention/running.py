"""A softmax and its means in one pass, with a running maximum: an online softmax.

A plain sum, divided at the end, could overflow where the mean does not. So a GPU scales all powers
down by the number of positions. A CPU would then flush tiny sums to zero, so there each mean is an
average at every step.
"""

import math

from jax_kiln.codegen.families.shared.attention.pattern import down_to_results
from jax_kiln.codegen.families.shared.attention.softmax import Softmax
from jax_kiln.codegen.families.shared.attention.task import LOG2_E, Task
from jax_kiln.codegen.kernel.values import Load, volume
from jax_kiln.codegen.target import TileTarget
from jax_kiln.hlo.dtypes import F16, F32
from jax_kiln.hlo.maths.exponential import exp
from jax_kiln.hlo.maths.floats import fma
from jax_kiln.hlo.scalar import Value


def _raise_top(t: Task, softmax: Softmax, scores: Load) -> tuple[Value, Value]:
    """Fills in a block's scores. Returns them, and the old maximum, each less the new maximum."""
    b, top, shift, drop = t.builder, t.sums[softmax.top], t.tile(F32, t.row), t.tile(F32, t.row)
    score = t.placed(softmax.top.summand, t.score(down_to_results([softmax.top.summand])))
    t.assign([(scores, t.is_new.where(score, -math.inf))], t.column)
    new_top = b.apply("max", top, b.total("max", scores, -math.inf, (t.column,)))
    # Until a score is finite there is nothing to subtract, and -inf less -inf would be NaN.
    finite = new_top.eq(-math.inf).where(0, new_top)
    t.assign([(top, new_top), (shift, finite), (drop, top - finite)])
    return scores - shift, drop


def _add_block(t: Task, softmax: Softmax, powers: Value, fading: Load) -> None:
    for total, _ in softmax.means:
        weights = t.tile(t.summand(total).dtype, t.column, t.row)
        t.assign([(weights, powers.to(weights.dtype))], t.column)
        t.assign([(t.sums[total], t.sums[total] * fading)], *t.columns_of(total))
        t.weigh(total, weights)


def _as_averages(t: Task, softmax: Softmax) -> None:
    weight, scores = t.sums[softmax.weight], t.tile(F32, t.column, t.row)
    fading, share = t.tile(F32, t.row), t.tile(F32, t.row)
    for _ in t.blocks():
        lowered, drop = _raise_top(t, softmax, scores)
        t.assign([(scores, exp(lowered))], t.column)
        kept = weight * exp(drop)
        new_weight = kept + t.builder.total("add", scores, -0.0, (t.column,))
        inverse = 1 / new_weight.eq(0).where(1, new_weight)
        t.assign([(weight, new_weight), (share, inverse), (fading, kept * inverse)])
        _add_block(t, softmax, scores * share, fading)
    t.assign([(weight, weight.eq(0).where(math.nan, weight))])
    for total, is_divided in softmax.means:
        mean = t.sums[total]
        finished = weight.eq(weight).where(mean, weight) if is_divided else mean * weight
        t.assign([(mean, finished)], *t.columns_of(total))


def _as_scaled_sums(t: Task, softmax: Softmax) -> None:
    b, weight, scores = t.builder, t.sums[softmax.weight], t.tile(F32, t.column, t.row)
    fading, bits = t.tile(F32, t.row), volume(t.attention.positions).bit_length()
    if any(t.summand(total).dtype is F16 for total, _ in softmax.means):
        bits = 0  # Such weights have no range to spare, and their sums cannot overflow.
    for _ in t.blocks():
        lowered, drop = _raise_top(t, softmax, scores)
        t.assign([(scores, b.apply("rough_exp2", fma(lowered, LOG2_E, -bits)))], t.column)
        t.assign([(fading, b.apply("rough_exp2", drop * LOG2_E))])
        t.assign([(weight, fma(weight, fading, b.total("add", scores, -0.0, (t.column,))))])
        _add_block(t, softmax, scores, fading)
    t.assign([(weight, weight.eq(0).where(math.nan, weight))])
    for total, is_divided in softmax.means:
        scale = 1 / weight if is_divided else weight.eq(weight).where(2.0**bits, weight)
        t.assign([(t.sums[total], t.sums[total] * scale)], *t.columns_of(total))
    t.assign([(weight, weight * 2.0**bits)])


def sum_in_one_pass(t: Task, softmax: Softmax) -> None:
    t.start(t.attention.totals)
    (_as_scaled_sums if isinstance(t.target, TileTarget) else _as_averages)(t, softmax)
