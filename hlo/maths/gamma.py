"""lgamma and digamma of an f32, by Stirling's series in f64, and lgamma of an f64."""

import math
from fractions import Fraction

from jax_kiln.hlo.dtypes import F32, F64
from jax_kiln.hlo.maths import coefficients, double_words
from jax_kiln.hlo.maths.double_words import DoubleWord
from jax_kiln.hlo.maths.exponential import log
from jax_kiln.hlo.maths.floats import fma, is_infinite, polynomial, two_sum
from jax_kiln.hlo.maths.trigonometric import sine_and_cosine_of_small
from jax_kiln.hlo.scalar import Value

_SHIFT = 8  # From here on, the series' first omitted term is below the rounding error.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_LGAMMA = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, start=1)][::-1]
_DIGAMMA = [b / (2 * k) for k, b in enumerate(_BERNOULLI, start=1)][::-1]
_EULER, _ZETA_2, _ZETA_3 = 0.5772156649015329, math.pi**2 / 6, 1.2020569031595942
_TERMS_AT_2 = Fraction("0.322467033424113218236207583"), Fraction("0.422784335098467139393487910")
_NEAR_A_ROOT = 2.0**-10
_LEAST_AFTER_CANCELLING = 1 / 128


def _shifted(y: Value) -> tuple[Value, Value, Value]:
    """A large enough y + n, the product y (y + 1) ... (y + n - 1), and that one's derivative."""
    is_small, u = y < _SHIFT, y * (y + 7)  # Pairing the factors leaves u (u + 6) (u + 10) (u + 12).
    product, slope = u * polynomial(u, (1, 28, 252, 720)), polynomial(u, (4, 84, 504, 720))
    slope *= fma(y, 2, 7)
    return is_small.where(y + _SHIFT, y), is_small.where(product, 1), is_small.where(slope, 0)


def _sine_and_cosine_of_pi_times(x: Value) -> tuple[Value, Value]:
    """Both may have the wrong sign, but then both do."""
    sine, cosine = sine_and_cosine_of_small((x - x.builder.apply("round", x)) * (math.pi / 2))
    return sine * cosine * 2, (cosine - sine) * (cosine + sine)


def _stirling_terms(z: Value) -> Value:
    """lgamma(z) - (z - 1/2) (log(z) - 1)."""
    inverse = 1 / z
    return fma(polynomial(inverse * inverse, _LGAMMA), inverse, math.log(2 * math.pi) / 2 - 0.5)


def _steps_to_two(whole: Value, u: Value) -> DoubleWord:
    """The product that relates gamma(whole + u) to gamma(2 + u). Only 1 + u can be inexact."""
    is_below, first = whole < 2, u + 1
    product = DoubleWord(is_below.where(first, 1), is_below.where(u - (first - 1), 0))
    start, count = is_below.where(u, u + 2), is_below.where(1 - whole, whole - 2)
    direction = is_below.where(-1, u.like(1))
    for step in range(_SHIFT):
        factor = (count > step).where(fma(direction, step, start), 1)
        product = double_words.multiply(product, factor)
    return product


def _lgamma_of_double(x: Value) -> Value:
    """A small x is moved by whole steps to 2 + u, where the series has the root as a factor."""
    b, is_large, zero = x.builder, x >= _SHIFT, x.like(0)
    whole = b.apply("round", x)
    product = _steps_to_two(whole, u := x - whole)
    argument = is_large.where(x, product.high)
    high, low = double_words.log(abs(argument))
    series = DoubleWord(polynomial(u, coefficients.LGAMMA[F64]), zero)
    for term in _TERMS_AT_2:
        series = double_words.horner_step(series, DoubleWord(u, zero), term)
    sign, shifted = (whole < 2).where(-1, x.like(1)), double_words.multiply(series, u)
    total, error = two_sum(shifted.high, sign * high)
    near = total + fma(sign, fma(product.low, 1 / argument, low), error + shifted.low)
    far = fma(x - 0.5, high - 1, fma(x - 0.5, low, _stirling_terms(argument)))
    result = argument.eq(0).where(math.inf, is_large.where(far, near))
    is_beside_root = (x < 0) & (abs(result) < _LEAST_AFTER_CANCELLING)
    is_ordinary = (whole > -_SHIFT) & (x < math.inf) & ~is_beside_root
    return b.rarely(~is_ordinary, b.library("lgamma", x), result)


def lgamma(narrow: Value) -> Value:
    if narrow.dtype is F64:
        return _lgamma_of_double(narrow)
    x = narrow.to(F64)
    (z, product, _), (sine, _) = _shifted(abs(x)), _sine_and_cosine_of_pi_times(x)
    # Below zero, the reflection formula's factor shares the logarithm.
    divisor = (x < 0).where(product * math.pi / abs(x * sine), product)
    result = fma(z - 0.5, log(z) - 1, _stirling_terms(z)) - log(divisor)
    result = is_infinite(narrow).where(math.inf, (x < 0).where(-result, result).to(F32))
    # Beside 1 and 2 nearly all of that cancels, and a few terms of the Taylor series do better.
    is_two = x > 1.5
    t, step = x - is_two.where(2, x.like(1)), is_two.to(F64)
    taylor = fma(fma(t, (step - _ZETA_3) * (1 / 3), (_ZETA_2 - step) * 0.5), t, step - _EULER) * t
    return (abs(t) < _NEAR_A_ROOT).where((taylor + 0).to(F32), result)


def digamma(narrow: Value) -> Value:
    x = narrow.to(F64)
    z, product, slope = _shifted((x < 0).where(1 - x, x))
    inverse, (sine, cosine) = 1 / z, _sine_and_cosine_of_pi_times(x)
    series = fma(polynomial(inverse * inverse, _DIGAMMA), inverse, 0.5) * inverse
    # One division serves both the shift and the reflection.
    sine, cosine = (x < 0).where(sine, 1), (x < 0).where(cosine * math.pi, 0)
    correction = fma(slope, sine, cosine * product) / (product * sine)
    return sine.eq(0).where(math.nan, log(z) - series - correction).to(F32)
