"""sin, cos, tan and atan2."""

import math

from jax_kiln.hlo.dtypes import F32, F64
from jax_kiln.hlo.maths import coefficients
from jax_kiln.hlo.maths.floats import copy_sign, fma, is_negative, nearest_multiple, polynomial
from jax_kiln.hlo.scalar import Operand, Value

# pi / 2 as a sum of three floats, and the size of argument up to which three are enough.
_HALF_PI = {
    F32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    F64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_REDUCIBLE = {F32: 2.0**22, F64: 2.0**30}


def sine_and_cosine_of_small(r: Value, tail: Operand = 0) -> tuple[Value, Value]:
    """Of r + tail, within pi / 4 of zero. The tail is too small for the cosine to see."""
    square = r * r
    sine = r + fma(polynomial(square, coefficients.SIN[r.dtype]) * square, r, tail)
    return sine, fma(polynomial(square, coefficients.COS[r.dtype]), square, 1)


def _by_quadrant(x: Value) -> tuple[Value, Value, Value]:
    """(n, sin r, cos r) such that x = n * pi / 2 + r."""
    multiple, quadrant = nearest_multiple(x, 2 / math.pi)
    head, middle, tail = _HALF_PI[x.dtype]
    r = fma(multiple, -middle, fma(multiple, -head, x))
    # Taking the tail from r would round r twice.
    return quadrant, *sine_and_cosine_of_small(r, multiple * -tail)


def _unless_huge(function: str, x: Value, result: Value) -> Value:
    b = x.builder
    return b.rarely(abs(x) > _REDUCIBLE[x.dtype], b.library(function, x), result)


def _sine_in(quadrant: Value, sine: Value, cosine: Value) -> Value:
    size = (quadrant & 1).eq(0).where(sine, cosine)
    return (quadrant & 2).eq(0).where(size, -size)


def sin(x: Value) -> Value:
    return _unless_huge("sin", x, x.eq(0).where(x, _sine_in(*_by_quadrant(x))))


def cos(x: Value) -> Value:
    quadrant, sine, cosine = _by_quadrant(x)
    return _unless_huge("cos", x, _sine_in(quadrant + 1, sine, cosine))


def tan(x: Value) -> Value:
    quadrant, sine, cosine = _by_quadrant(x)
    is_even = (quadrant & 1).eq(0)
    ratio = is_even.where(sine, -cosine) / is_even.where(cosine, sine)
    return _unless_huge("tan", x, x.eq(0).where(x, ratio))


def atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    small, large = is_steep.where(abs(x), abs(y)), is_steep.where(abs(y), abs(x))
    # Equal sizes cover 0 / 0 and inf / inf.
    t = small.eq(large).where(large.eq(0).where(0, x.like(1)), small / large)
    angle = fma(polynomial(t * t, coefficients.ATAN[x.dtype]) * (t * t), t, t)
    head, tail, _ = _HALF_PI[x.dtype]
    angle = is_steep.where(head - (angle - tail), angle)
    return copy_sign(is_negative(x).where(2 * head - (angle - 2 * tail), angle), y)
