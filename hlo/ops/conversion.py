"""Ops that change an element's type or precision."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import PRED, DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.maths import floats
from jax_kiln.hlo.maths.narrow_floats import round_off_bits
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require
from jax_kiln.hlo.ops.pointwise import Elementwise, cast, flush_subnormals, narrow, widen
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value
from jax_kiln.hlo.shape import Shape


def _rounded(x: Array, dtype: DType) -> Array:
    """ml_dtypes rounds through f32. Rounding to odd on the way there makes that harmless."""
    if x.dtype == np.float32:
        return cast(x, dtype)
    exact = x.astype(np.longdouble)
    single = exact.astype(np.float32)
    code = single.view(np.int32) - (np.abs(single) > np.abs(exact))
    odd = np.asarray(code | ((single != exact) & np.isfinite(exact)), np.int32)
    return cast(odd.view(np.float32), dtype)


def convert_array(x: Array, dtype: DType) -> Array:
    source = dtypes.BY_NUMPY[x.dtype]
    if source is dtype:
        return x
    if dtype is PRED:
        return np.asarray(widen(x) != 0)
    x = x.astype(source.wide.numpy)
    if source.is_complex and not dtype.is_complex:
        x = x.real
    if dtype.is_integer and x.dtype.kind == "f":
        inside = np.clip(x.astype(np.longdouble), dtype.lowest, dtype.highest)
        return narrow(np.where(np.isnan(x), 0, inside), dtype)
    if dtype.is_float and dtype.wide is not dtype:
        return _rounded(x, dtype)
    if x.dtype == dtype.numpy:
        return x
    return narrow(flush_subnormals(x), dtype)


@define("convert", Category.ELEMENTWISE, 1)
class Convert(Elementwise):
    """Floats round to nearest even.

    Going to an integer truncates and saturates, and NaN gives 0.
    """

    def result_dtype(self, instruction: Instruction) -> DType:
        return instruction.dtype

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return convert_array(args[0], instruction.dtype)

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        return args[0].to(instruction.dtype)


@define("copy", Category.ELEMENTWISE, 1)
class Copy(Elementwise):
    """The same array in a buffer of its own, perhaps with another layout."""

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0]

    def flops(self, instruction: Instruction) -> int:
        return 0

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        return args[0]


@define("bitcast-convert", Category.MOVEMENT, 1)
class BitcastConvert(Op):
    """Between widths, a minor dimension holds the pieces of one element, lowest bits first."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        before, after = x.dtype.bits, instruction.dtype.bits
        if before == after:
            return Shape(instruction.dtype, x.dims)
        require(max(before, after) <= 64, "a 128-bit element cannot be split or joined")
        require(max(before, after) % min(before, after) == 0, "the pieces do not fill an element")
        if before > after:
            return Shape(instruction.dtype, (*x.dims, before // after))
        require(x.dims[-1:] == (after // before,), "the last dimension does not fill one element")
        return Shape(instruction.dtype, x.dims[:-1])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        source, dtype = instruction.operands[0].dtype, instruction.dtype
        if source is dtype:
            return args[0]
        codes: Array = np.array(args[0]).view(source.storage.numpy).astype(np.uint64)
        codes &= (1 << source.bits) - 1
        small, large = sorted((source.bits, dtype.bits))
        shifts = np.arange(0, large, small, dtype=np.uint64)
        if source.bits > dtype.bits:
            codes = (codes[..., None] >> shifts) & ((1 << small) - 1)
        elif source.bits < dtype.bits:
            codes = np.asarray((codes << shifts).sum(-1))
        return codes.astype(dtype.storage.numpy).view(dtype.numpy)

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        (x,) = instruction.operands
        dtype, before, after = instruction.dtype, x.dtype.bits, instruction.dtype.bits
        if before == after:
            return [b.read(x, index).view(dtype)]
        if before > after:
            code = b.read(x, index[:-1]).view(x.dtype.storage)
            shift = ((index[-1] % (before // after)) * after).to(code.dtype)
            return [((code >> shift) & ((1 << after) - 1)).to(dtype.storage).view(dtype)]
        joined = b.constant(0, dtype.storage)
        for piece in range(after // before):
            code = b.read(x, (*index, b.index(piece))).view(x.dtype.storage)
            joined |= (code & ((1 << before) - 1)).to(joined.dtype) << (piece * before)
        return [joined.view(dtype)]


@define("reduce-precision", Category.ELEMENTWISE, 1)
class ReducePrecision(Elementwise):
    """Rounds to `mantissa_bits`. Outside the normal range of `exponent_bits`, gives 0 or inf."""

    @staticmethod
    def _normal_range(instruction: Instruction) -> tuple[float, float] | None:
        if instruction["exponent_bits"] >= instruction.dtype.finfo.nexp:
            return None
        bias = (1 << (instruction["exponent_bits"] - 1)) - 1
        return 2.0 ** (1 - bias), 2.0 ** (bias + 1)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        x = widen(args[0]).astype(np.float64)
        if instruction["mantissa_bits"] < instruction.dtype.finfo.nmant:
            exponent = np.maximum(np.frexp(x)[1], instruction.dtype.finfo.minexp + 1)
            place = exponent - 1 - instruction["mantissa_bits"]
            x = np.ldexp(np.rint(np.ldexp(x, -place)), place)
        if limits := self._normal_range(instruction):
            x = np.where(np.abs(x) < limits[0], np.copysign(0, x), x)
            x = np.where(np.abs(x) >= limits[1], np.copysign(np.inf, x), x)
        return narrow(x, instruction.dtype)

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        (x,) = args
        dropped = x.dtype.finfo.nmant - instruction["mantissa_bits"]
        result = x
        if dropped > 0:
            result = (round_off_bits(x.view(x.dtype.storage), dropped) << dropped).view(x.dtype)
        wide = result.widened()
        if limits := self._normal_range(instruction):
            size = (abs(wide) >= limits[1]).where(math.inf, (abs(wide) < limits[0]).where(0, wide))
            result = floats.copy_sign(size, wide).to(x.dtype)
        return floats.is_nan(x.widened()).where(x, result)
