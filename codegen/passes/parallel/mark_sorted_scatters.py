"""Gives a scatter the attribute `is_sorted` if its indices are running counts, as in `nonzero`.

They then start at 0 or more and never fall. A program's own promise of that is not trusted, since
threads would race if it were broken.
"""

from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.codegen.target import FEWEST_FOR_MORE_KERNELS, Target
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.reduction import monoid
from jax_kiln.hlo.ops.window import Window


def _holds_counts(x: Instruction) -> bool:
    return x.dtype.is_integer and x.shape.size <= min(x.dtype.highest, S32.highest)


def _same_if_not_negative(x: Instruction) -> Instruction | None:
    """The operand whose elements `x` has, in their order, if those are counts."""
    match x.opcode, x.operands:
        case "reshape" | "convert", [operand]:
            return operand
        case "maximum", [first, second] if 0 in (splat_value(first), splat_value(second)):
            return second if splat_value(first) == 0 else first
        case "select", [test, _, operand] if test.opcode == "compare" and test["direction"] == "LT":
            is_sign = test.operands[0] is operand and splat_value(test.operands[1]) == 0
            return operand if is_sign else None
    return None


def _is_running_count(x: Instruction) -> bool:
    while _holds_counts(x) and (operand := _same_if_not_negative(x)):
        x = operand
    size = x.shape.size if x.opcode == "reduce-window" and not x.shape.is_tuple else 0
    if not size or not _holds_counts(x) or x["window"] != (Window(size, padding_low=size - 1),):
        return False
    terms, init = x.operands
    is_mask = terms.opcode == "convert" and terms.operands[0].dtype is PRED
    return is_mask and monoid(x.called[0]) == "add" and splat_value(init) == 0


def mark_sorted_scatters(module: Module, target: Target) -> bool:
    if target.threads < FEWEST_FOR_MORE_KERNELS:
        return False
    scatters = (x for x in module.host_instructions() if x.opcode == "scatter")
    found = [x for x in scatters if not x.shape.is_tuple and _is_running_count(x.operands[1])]
    for x in found:
        x.attrs["is_sorted"] = True
    return bool(found)
