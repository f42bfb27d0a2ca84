"""Comparison and selection."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import PRED, DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import Category, Evaluate, define, require
from jax_kiln.hlo.ops.pointwise import Elementwise, Expansion, widen
from jax_kiln.hlo.scalar import Value

_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}


def _total_order_key(x: Value) -> Value:
    """An integer that sorts as -NaN < -inf < -0 < +0 < inf < NaN."""
    code = x.view(dtypes.integer(8 * x.dtype.itemsize, signed=True))
    if not x.dtype.has_sign_bit:
        return code.to(dtypes.U8)
    code <<= code.dtype.bits - x.dtype.bits
    key = code ^ ((code >> (code.dtype.bits - 1)) & code.dtype.highest)
    # These formats use the code of -0 for their only NaN.
    if "fnuz" in x.dtype.name:
        return code.eq(code.dtype.lowest).where(code.dtype.highest, key)
    return key


def total_order_of(x: Array) -> Array:
    code = x.view(f"i{x.itemsize}") if x.itemsize >= 4 else x.astype(np.float32).view(np.int32)
    if "fnuz" in x.dtype.name:
        code = np.where(np.isnan(x), np.iinfo(np.int32).max, code)
    return np.where(code < 0, code ^ np.iinfo(code.dtype).max, code)


@define("compare", Category.ELEMENTWISE, 2)
class Compare(Elementwise):
    """Attributes: `direction` (EQ, NE, LT, LE, GT or GE) and `total_order`."""

    def result_dtype(self, instruction: Instruction) -> DType:
        x, y = instruction.operands
        require(x.dtype is y.dtype, "operands differ in type")
        require(instruction["direction"] in ("EQ", "NE", *_RELATIONS), "unknown direction")
        return PRED

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        x, y = map(total_order_of if instruction["total_order"] else widen, args)
        relations = _RELATIONS | {"EQ": operator.eq, "NE": operator.ne}
        return np.asarray(relations[instruction["direction"]](x, y))

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        x, y = map(_total_order_key if instruction["total_order"] else Value.widened, args)
        direction = instruction["direction"]
        if x.dtype is PRED:
            x, y = x.to(dtypes.U8), y.to(dtypes.U8)
        if direction == "EQ":
            return x.real.eq(y.real) & x.imag.eq(y.imag)
        if direction == "NE":
            return x.real.ne(y.real) | x.imag.ne(y.imag)
        relation: Expansion = _RELATIONS[direction]
        if x.dtype.is_complex:
            return x.real.eq(y.real).where(relation(x.imag, y.imag), relation(x.real, y.real))
        return relation(x, y)


@define("select", Category.ELEMENTWISE, 3)
class Select(Elementwise):
    def result_dtype(self, instruction: Instruction) -> DType:
        condition, if_true, if_false = instruction.operands
        require(condition.dtype is PRED, "the condition must be pred")
        require(if_true.dtype is if_false.dtype, "the two choices differ in type")
        return if_true.dtype

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return np.where(*args)

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        return args[0].where(args[1], args[2])
