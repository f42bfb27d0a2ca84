"""Small tools for taking f32 and f64 values apart."""

import functools
import math
from collections.abc import Callable, Sequence

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.scalar import Operand, Value

# log(2) as a short head, whose product with any exponent is exact, and the rest.
LOG_2 = {
    dtypes.F32: (0.693145751953125, 1.428606820309417e-06),
    dtypes.F64: (0.6931471803691238, 1.9082149292705877e-10),
}


def unless_inlined(own: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Takes the library's function of the same name, on a machine where that is the faster."""

    @functools.wraps(own)
    def function(x: Value) -> Value:
        is_inlined = x.dtype is dtypes.F32 and own.__name__ in x.builder.inline_functions
        return x.builder.library(own.__name__, x) if is_inlined else own(x)

    return function


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.builder.apply("fma", a, b, c)


def two_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded sum and its error, by Knuth's method. The error is NaN on overflow."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def sum_rounded_to_odd(x: Value, y: Value) -> Value:
    """An inexact sum gets an odd last bit, so rounding it to fewer bits does not round twice."""
    total, error = two_sum(x, y)
    is_too_large = is_negative(error).ne(is_negative(total))
    odd = (bits(total) - is_too_large.to(bits(total).dtype)) | 1
    return (abs(error) > 0).where(odd.view(x.dtype), total)


def sqrt(x: Value) -> Value:
    return x.builder.apply("sqrt", x)


@unless_inlined
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def bits(x: Value) -> Value:
    return x.view(dtypes.integer(x.dtype.bits, signed=True))


def is_nan(x: Value) -> Value:
    return x.ne(x)


def is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf)


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, which tells -0.0 from 0.0."""
    return bits(x) < 0


def copy_sign(magnitude: Value, sign: Value) -> Value:
    return (bits(abs(magnitude)) | (bits(sign) & bits(sign).dtype.lowest)).view(sign.dtype)


def at_most(x: Value, limit: float) -> Value:
    """One machine instruction, and NaN stays NaN."""
    return (x > limit).where(limit, x)


def at_least(x: Value, limit: float) -> Value:
    return (x < limit).where(limit, x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def split_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """As two chains, so that the processor waits half as long. It suits terms that shrink fast."""
    *upper, constant = coefficients
    even, odd = (polynomial(x * x, upper[start::-2][::-1]) for start in (-1, -2))
    return fma(fma(odd, x, even), x, constant)


def nearest_multiple(x: Value, inverse_step: float) -> tuple[Value, Value]:
    """round(x * inverse_step), as a float and as an integer.

    Adding 1.5 * 2**mantissa_bits leaves no room for a fraction, so the integer is in the low bits.
    """
    shifter = x.like(1.5 * 2.0**x.dtype.finfo.nmant)
    shifted = fma(x, inverse_step, shifter)
    return shifted - shifter, bits(shifted) - bits(shifter)


def power_of_two(exponent: Value, dtype: dtypes.DType) -> Value:
    """2**exponent, for an integer exponent in the normal range."""
    biased: Value = exponent + (1 - dtype.finfo.minexp)
    return (biased << int(dtype.finfo.nmant)).view(dtype)


def scaled(x: Value, multiple: Value, exponent: Value) -> Value:
    """x * 2**n, with n as `nearest_multiple` gives it. 2**n itself may be out of range."""
    if x.builder.has_scale:
        return x.builder.apply("scale", x, multiple)
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """(e, f) such that x = 2**e * (1 + f) and f is nearest to 0, for a positive, normal x."""
    mantissa_bits = x.dtype.finfo.nmant
    exponent = (bits(x) - bits(x.like(math.sqrt(0.5)))) >> mantissa_bits
    f = (bits(x) - (exponent << mantissa_bits)).view(x.dtype) - 1
    return exponent.to(x.dtype), f


def hypot(x: Value, y: Value) -> Value:
    b = x.builder
    large, small = b.apply("max", abs(x), abs(y)), b.apply("min", abs(x), abs(y))
    ratio = small / large
    length = large.eq(0).where(0, large * sqrt(fma(ratio, ratio, 1)))
    return (is_infinite(x) | is_infinite(y)).where(math.inf, length)


def remainder(x: Value, y: Value) -> Value:
    """Exact. While the quotient has no more bits than a float, it is right or one too large."""
    b, info, size, divisor = x.builder, x.dtype.finfo, abs(x), abs(y)
    quotient = b.apply("floor", size / divisor)
    rest = fma(-quotient, divisor, size)
    rest = copy_sign((rest < 0).where(rest + divisor, rest), x)
    is_ordinary = (divisor >= float(info.tiny / info.eps)) & (divisor < math.inf)
    return b.rarely(~(is_ordinary & (quotient < 2.0**info.nmant)), b.library("fmod", x, y), rest)
