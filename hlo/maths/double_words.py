"""log and exp with about 15 more bits than an f64 has, for functions that magnify their errors."""

import math
from fractions import Fraction
from typing import NamedTuple

from jax_kiln.hlo.dtypes import F64
from jax_kiln.hlo.maths import coefficients
from jax_kiln.hlo.maths.floats import (
    LOG_2,
    fma,
    nearest_multiple,
    scaled,
    split_exponent,
    split_polynomial,
)
from jax_kiln.hlo.scalar import Value


class DoubleWord(NamedTuple):
    """The sum of two f64s, of which the second is far smaller."""

    high: Value
    low: Value


def multiply(x: DoubleWord, y: Value) -> DoubleWord:
    high = x.high * y
    return DoubleWord(high, fma(x.low, y, fma(x.high, y, -high)))


def horner_step(total: DoubleWord, z: DoubleWord, term: Fraction) -> DoubleWord:
    """total * z + term, where `term` is so much the larger that subtracting the sum is exact."""
    high = fma(total.high, z.high, float(term))
    lost = fma(total.high, z.high, float(term) - high)
    low = fma(total.low, z.high, fma(total.high, z.low, float(term - Fraction(float(term)))))
    return DoubleWord(high, lost + low)


def log(x: Value) -> DoubleWord:
    """Of a positive, normal, finite number. With s = f / (2 + f), log(1 + f) = 2 atanh(s)."""
    (exponent, f), (head, tail) = split_exponent(x), LOG_2[F64]
    divisor = f + 2
    inverse = 1 / divisor
    s = f * inverse
    rest = fma(-s, f - (divisor - 2), fma(-s, divisor, f)) * inverse
    square = DoubleWord(s * s, fma(s + s, rest, fma(s, s, -(s * s))))
    series = DoubleWord(split_polynomial(square.high, coefficients.LOG_TAIL[F64]), x.like(0))
    for power in (5, 3, 1):
        series = horner_step(series, square, Fraction(2, power))
    near = multiply(series, s)
    high = fma(exponent, head, near.high)
    lost = fma(exponent, head, -high) + near.high
    return DoubleWord(high, fma(exponent, tail, lost + fma(series.high, rest, near.low)))


def exp(x: DoubleWord) -> Value:
    """Rounded to an f64. It must be within the range that `exponential.exp` clamps to."""
    (multiple, exponent), (head, tail) = nearest_multiple(x.high, 1 / math.log(2)), LOG_2[F64]
    large, small = fma(multiple, -head, x.high), fma(multiple, -tail, x.low)
    r = large + small
    linear, half = r + 1, r * 0.5
    high = fma(half, r, linear)
    lost = fma(half, r, linear - high) + ((1 - linear) + r)
    low = fma((large - r) + small, high, lost)
    cubic = split_polynomial(r, coefficients.EXP[F64][:-1])
    return scaled(high + fma(r * r * r, cubic, low), multiple, exponent)
