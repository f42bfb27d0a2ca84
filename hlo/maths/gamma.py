"""lgamma and digamma of an f32, by Stirling's series in f64."""

import math

from jax_kiln.hlo.dtypes import F32, F64
from jax_kiln.hlo.maths.exponential import log
from jax_kiln.hlo.maths.floats import fma, is_infinite, polynomial
from jax_kiln.hlo.maths.trigonometric import sine_and_cosine_of_small
from jax_kiln.hlo.scalar import Value

_SHIFT = 8  # From here on, the series' first omitted term is below the rounding error.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_LGAMMA = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, start=1)][::-1]
_DIGAMMA = [b / (2 * k) for k, b in enumerate(_BERNOULLI, start=1)][::-1]
_EULER, _ZETA_2, _ZETA_3 = 0.5772156649015329, math.pi**2 / 6, 1.2020569031595942
_NEAR_A_ROOT = 2.0**-10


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


def lgamma(narrow: Value) -> Value:
    x = narrow.to(F64)
    (z, product, _), (sine, _) = _shifted(abs(x)), _sine_and_cosine_of_pi_times(x)
    inverse = 1 / z
    series = fma(polynomial(inverse * inverse, _LGAMMA), inverse, math.log(2 * math.pi) / 2 - 0.5)
    # Below zero, the reflection formula's factor shares the logarithm.
    divisor = (x < 0).where(product * math.pi / abs(x * sine), product)
    result = fma(z - 0.5, log(z) - 1, series) - log(divisor)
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
