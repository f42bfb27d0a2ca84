"""Arithmetic, rounding and mathematical functions."""

import functools
import importlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import F32, F64, PRED, DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.maths import complex_numbers as cx
from jax_kiln.hlo.maths import exponential, floats, gamma, trigonometric
from jax_kiln.hlo.op import OPS, Category, Evaluate, define, require
from jax_kiln.hlo.ops.conversion import convert_array
from jax_kiln.hlo.ops.pointwise import Elementwise, Expansion, exactly, flush_subnormals, function
from jax_kiln.hlo.scalar import Opcode, Value


def _primitive(name: Opcode) -> Expansion:
    return lambda *args: args[0].builder.apply(name, *args)


def _same(x: Value) -> Value:
    return x


def _part(dtype: DType) -> DType:
    return dtype.part


# Arithmetic. On booleans, add is `or` and multiply is `and`.

function(
    "add", 2, np.add, pred=operator.or_, integer=operator.add, float=operator.add, complex=cx.add
)
function("subtract", 2, np.subtract, integer=operator.sub, float=operator.sub, complex=cx.subtract)
function(
    "multiply",
    2,
    np.multiply,
    pred=operator.and_,
    integer=operator.mul,
    float=operator.mul,
    complex=cx.multiply,
)
function("negate", 1, np.negative, integer=operator.neg, float=operator.neg, complex=cx.negate)
function("abs", 1, np.abs, result=_part, integer=abs, float=abs, complex=cx.modulus)


@define("fma", Category.ELEMENTWISE, 3)
class FusedMultiplyAdd(Elementwise):
    """a * b + c, rounded once."""

    def result_dtype(self, instruction: Instruction) -> DType:
        dtype = instruction.operands[0].dtype
        require(all(x.dtype is dtype for x in instruction.operands), "operands differ in type")
        require(dtype.is_float, f"it is not defined on {dtype}")
        return dtype

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        from fractions import Fraction

        def one(a: float, b: float, c: float) -> float:
            if not all(map(math.isfinite, (a, b, c))):
                return c if math.isfinite(a) and math.isfinite(b) else a * b + c
            exact = Fraction(a) * Fraction(b) + Fraction(c)
            return _as_double(exact, instruction.dtype) if exact else a * b + c

        dtype, wide = instruction.dtype, (exactly(x, instruction.dtype) for x in args)
        doubles = np.vectorize(one, otypes=[float])(*wide)
        return convert_array(flush_subnormals(doubles), dtype)

    def work(self, instruction: Instruction) -> float:
        return 1 if instruction.dtype.wide is instruction.dtype else 30

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        dtype = instruction.dtype
        if dtype.wide is dtype:
            return floats.fma(*args)
        # The product is exact in a type with twice the digits and twice the range.
        a, b, c = (x.to(F32 if dtype.finfo.nexp <= 5 else F64) for x in args)
        return floats.sum_rounded_to_odd(a * b, c).to(dtype)


def _as_double(exact: Any, dtype: DType) -> float:
    """The nearest to a fraction, or if `dtype` is narrower, one that will round as `exact` does."""
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if dtype is F64 or nearest == exact or np.float64(nearest).view(np.int64) & 1:
        return nearest
    return math.nextafter(nearest, math.inf if exact > nearest else -math.inf)


def _safe_divisor(x: Value, y: Value) -> Value:
    """1 in place of the divisors on which machines trap. It makes lowest / -1 = lowest."""
    traps = y.eq(0)
    if x.dtype.is_signed:
        traps |= x.eq(x.dtype.lowest) & y.eq(-1)
    return traps.where(1, y)


def _divide_integers(x: Value, y: Value) -> Value:
    return y.eq(0).where(-1, x / _safe_divisor(x, y))


def _integer_remainder(x: Value, y: Value) -> Value:
    return y.eq(0).where(x, x.builder.apply("rem", x, _safe_divisor(x, y)))


def _remainder_of(x: Array, y: Array) -> Array:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _quotient_of(x: Array, y: Array) -> Any:
    if x.dtype.kind in "fc":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


function(
    "divide",
    2,
    _quotient_of,
    work=4,
    integer=_divide_integers,
    float=operator.truediv,
    complex=cx.divide,
)
function(
    "remainder",
    2,
    _remainder_of,
    work=12,
    integer=_integer_remainder,
    float=floats.remainder,
)


def _integer_power(x: Value, y: Value) -> Value:
    result, square = x.like(1), x
    for bit in range(x.dtype.bits - x.dtype.is_signed):
        result = (y & (1 << bit)).ne(0).where(result * square, result)
        square = square * square
    if not x.dtype.is_signed:
        return result
    return ((y < 0) & abs(x).ne(1)).where(0, result)


def _power_of(x: Array, y: Array) -> Any:
    if x.dtype.kind in "fc":
        # For a lone exponent of 0.5 NumPy takes a square root, which differs at -inf and -0.
        x, y = np.broadcast_arrays(x, y)
        return np.power(x.flatten(), y.flatten()).reshape(x.shape)
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


function(
    "power",
    2,
    _power_of,
    work=120,
    transcendental=True,
    library="pow",
    integer=_integer_power,
    float=exponential.power,
    complex=cx.power,
)


def _sign_of(x: Array) -> Any:
    return np.where(x == 0, x, x / np.abs(x) if x.dtype.kind == "c" else np.sign(x))


function(
    "sign",
    1,
    _sign_of,
    work=4,
    complex=cx.sign,
    integer=lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    float=lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
)


def _extreme_of(pick: np.ufunc, is_maximum: bool) -> Callable[[Array, Array], Any]:
    def meaning(x: Array, y: Array) -> Any:
        if x.dtype.kind == "c":
            return np.where((x > y) if is_maximum else (y > x), x, y)
        if x.dtype.kind == "f":  # NumPy does not order the two zeros.
            return np.where(x == y, np.where(np.signbit(x) == is_maximum, y, x), pick(x, y))
        return pick(x, y)

    return meaning


function(
    "maximum",
    2,
    _extreme_of(np.maximum, True),
    work=2,
    pred=operator.or_,
    integer=_primitive("max"),
    float=_primitive("max"),
    complex=lambda z, w: cx.is_greater(z, w).where(z, w),
)
function(
    "minimum",
    2,
    _extreme_of(np.minimum, False),
    work=2,
    pred=operator.and_,
    integer=_primitive("min"),
    float=_primitive("min"),
    complex=lambda z, w: cx.is_greater(w, z).where(z, w),
)


@define("clamp", Category.ELEMENTWISE, 3)
class Clamp(Elementwise):
    """clamp(low, x, high) = minimum(maximum(x, low), high)."""

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        low, x, high = args
        raised = OPS["maximum"].reference(instruction, [x, low], evaluate)
        return OPS["minimum"].reference(instruction, [raised, high], evaluate)

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        low, x, high = args
        maximum, minimum = OPS["maximum"], OPS["minimum"]
        assert isinstance(maximum, Elementwise) and isinstance(minimum, Elementwise)
        return minimum.expand(instruction, [maximum.expand(instruction, [x, low]), high])


# Rounding


def _round_half_away(x: Value) -> Value:
    below = x.builder.apply("floor", abs(x))
    return floats.copy_sign((abs(x) - below >= 0.5).where(below + 1, below), x)


def _rounded_half_away(x: Array) -> Any:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


function("floor", 1, np.floor, float=_primitive("floor"))
function("ceil", 1, np.ceil, float=_primitive("ceil"))
function("round-nearest-even", 1, np.rint, float=_primitive("round"))
function("round-nearest-afz", 1, _rounded_half_away, work=6, float=_round_half_away)
function("is-finite", 1, np.isfinite, result=lambda _: PRED, float=lambda x: abs(x) < math.inf)

# Transcendental functions


def _special(name: str) -> Callable[[Array], Any]:
    """SciPy comes with JAX, but is slow to import. These two ops are never made for f64."""

    def meaning(x: Array) -> Any:
        result = getattr(importlib.import_module("scipy.special"), name)(x)
        return np.abs(result, where=np.isinf(x), out=np.array(result))  # As in C: -inf gives inf.

    return meaning


_maths = functools.partial(function, transcendental=True, work=22)
_maths("sqrt", 1, np.sqrt, work=5, float=floats.sqrt, complex=cx.sqrt)
_maths("rsqrt", 1, lambda x: 1 / np.sqrt(x), work=9, float=floats.rsqrt, complex=cx.rsqrt)
_maths(
    "cbrt",
    1,
    lambda x: x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x),
    work=100,
    float=exponential.cbrt,
    complex=cx.cbrt,
)
_maths("exponential", 1, np.exp, float=exponential.exp, complex=cx.exp)
_maths("exponential-minus-one", 1, np.expm1, float=exponential.expm1, complex=cx.expm1)
_maths(
    "exp2",
    1,
    np.exp2,
    work=30,
    float=exponential.exp2,
    complex=lambda z: cx.exp(cx.multiply(z, z.like(math.log(2)))),
)
_maths("log", 1, np.log, float=exponential.log, complex=cx.log)
_maths("log-plus-one", 1, np.log1p, work=30, float=exponential.log1p, complex=cx.log1p)
_maths(
    "log2",
    1,
    np.log2,
    float=exponential.log2,
    complex=lambda z: cx.divide(cx.log(z), z.like(math.log(2))),
)
_maths(
    "logistic", 1, lambda x: 1 / (1 + np.exp(-x)), float=exponential.logistic, complex=cx.logistic
)
_maths("tanh", 1, np.tanh, float=exponential.tanh, complex=cx.tanh)
_maths(
    "erf", 1, np.vectorize(math.erf, otypes=[float]), work=35, library="erf", float=exponential.erf
)
_maths("lgamma", 1, _special("gammaln"), work=220, library="lgamma", float=gamma.lgamma)
_maths("digamma", 1, _special("digamma"), work=160, float=gamma.digamma)
_maths("sine", 1, np.sin, work=30, float=trigonometric.sin, complex=cx.sin)
_maths("cosine", 1, np.cos, work=30, float=trigonometric.cos, complex=cx.cos)
_maths("tan", 1, np.tan, work=35, float=trigonometric.tan, complex=cx.tan)


def _angle_of(y: Array, x: Array) -> Any:
    if x.dtype.kind == "c":
        return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))
    return np.arctan2(y, x)


_maths("atan2", 2, _angle_of, work=35, float=trigonometric.atan2, complex=cx.atan2)

# Complex numbers


def _complex_of(real: Array, imag: Array) -> Array:
    result = np.empty(real.shape, np.promote_types(real.dtype, np.complex64))
    result.real, result.imag = real, imag
    return result


function(
    "complex",
    2,
    _complex_of,
    work=0,
    result=dtypes.complex_of,
    float=lambda real, imag: real.builder.complex(real, imag),
)
function("real", 1, np.real, work=0, result=_part, float=_same, complex=lambda z: z.real)
function(
    "imag", 1, np.imag, work=0, result=_part, float=lambda x: x.like(0), complex=lambda z: z.imag
)
