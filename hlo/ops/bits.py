"""Logic, shifts and counts of bits."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import Category, Evaluate, define, require
from jax_kiln.hlo.ops.pointwise import Elementwise, function, narrow, widen
from jax_kiln.hlo.scalar import Value

function("and", 2, np.bitwise_and, pred=operator.and_, integer=operator.and_)
function("or", 2, np.bitwise_or, pred=operator.or_, integer=operator.or_)
function("xor", 2, np.bitwise_xor, pred=operator.xor, integer=operator.xor)
function("not", 1, np.invert, pred=operator.invert, integer=operator.invert)


class _OnBits(Elementwise):
    """An op whose meaning depends on the type's true width, and not on its sign."""

    def on_integers(self, width: int, *args: int) -> int:
        raise NotImplementedError

    def on_values(self, width: int, *args: Value) -> Value:
        raise NotImplementedError

    def result_dtype(self, instruction: Instruction) -> DType:
        dtype = instruction.operands[0].dtype
        require(dtype.is_integer, f"it is not defined on {dtype}")
        require(all(x.dtype is dtype for x in instruction.operands), "operands differ in type")
        return dtype

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        width = instruction.dtype.bits
        mask = (1 << width) - 1

        def one(*numbers: int) -> int:
            return self.on_integers(width, *(int(n) & mask for n in numbers)) & mask

        return narrow(np.vectorize(one, otypes=[np.uint64])(*map(widen, args)), instruction.dtype)

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        width = instruction.dtype.bits
        unsigned = [x.to(dtypes.integer(width, signed=False)).widened() for x in args]
        return self.on_values(width, *unsigned).to(instruction.dtype)


@define("shift-left", Category.ELEMENTWISE, 2)
class ShiftLeft(_OnBits):
    """Every amount is defined: a negative one, or one of the bit width or more, gives 0."""

    def on_integers(self, width: int, *args: int) -> int:
        return args[0] << min(args[1], width)

    def on_values(self, width: int, *args: Value) -> Value:
        return (args[1] < width).where(args[0] << args[1], 0)


@define("shift-right-logical", Category.ELEMENTWISE, 2)
class ShiftRightLogical(_OnBits):
    def on_integers(self, width: int, *args: int) -> int:
        return args[0] >> args[1]

    def on_values(self, width: int, *args: Value) -> Value:
        return (args[1] < width).where(args[0] >> args[1], 0)


@define("shift-right-arithmetic", Category.ELEMENTWISE, 2)
class ShiftRightArithmetic(_OnBits):
    def on_integers(self, width: int, *args: int) -> int:
        return (args[0] - (args[0] >> (width - 1) << width)) >> args[1]

    def on_values(self, width: int, *args: Value) -> Value:
        signed = args[0].to(dtypes.integer(width, signed=True)).widened()
        return signed >> (args[1] < width).where(args[1], width - 1).to(signed.dtype)


@define("popcnt", Category.ELEMENTWISE, 1)
class PopulationCount(_OnBits):
    def on_integers(self, width: int, *args: int) -> int:
        return args[0].bit_count()

    def on_values(self, width: int, *args: Value) -> Value:
        return args[0].builder.apply("popcnt", *args)


@define("count-leading-zeros", Category.ELEMENTWISE, 1)
class CountLeadingZeros(_OnBits):
    def on_integers(self, width: int, *args: int) -> int:
        return width - args[0].bit_length()

    def on_values(self, width: int, *args: Value) -> Value:
        return args[0].builder.apply("clz", *args) - (args[0].dtype.bits - width)
