"""exp, log and the functions built on them. docs/numerics.md has their measured errors."""

import math

from jax_kiln.hlo.dtypes import F32, F64
from jax_kiln.hlo.maths import coefficients, double_words
from jax_kiln.hlo.maths.floats import (
    LOG_2,
    at_least,
    at_most,
    copy_sign,
    fma,
    is_infinite,
    is_negative,
    nearest_multiple,
    polynomial,
    power_of_two,
    scaled,
    split_exponent,
    split_polynomial,
    unless_inlined,
)
from jax_kiln.hlo.scalar import Value

# Beyond these, exp has certainly overflowed or underflowed.
_EXP_RANGE = {F32: (-105.0, 89.0), F64: (-746.0, 710.0)}


def _split_exp(x: Value) -> tuple[Value, Value, Value]:
    """n as a float and as an integer, and q, such that exp(x) = 2**n * (1 + q)."""
    head, tail = LOG_2[x.dtype]
    multiple, exponent = nearest_multiple(x, 1 / math.log(2))
    r = fma(multiple, -tail, fma(multiple, -head, x))
    return multiple, exponent, fma(polynomial(r, coefficients.EXP[x.dtype]), r * r, r)


@unless_inlined
def exp(x: Value) -> Value:
    low, high = _EXP_RANGE[x.dtype]
    multiple, exponent, q = _split_exp(at_most(at_least(x, low), high))
    if x.builder.has_scale:
        return scaled(q + 1, multiple, exponent)
    half = exponent >> 1  # As `scaled` does it, with the addition in the first product.
    first = power_of_two(half, x.dtype)
    return fma(q, first, first) * power_of_two(exponent - half, x.dtype)


def expm1(x: Value) -> Value:
    _, exponent, q = _split_exp(at_most(at_least(x, -40), _EXP_RANGE[x.dtype][1]))
    half_scale = power_of_two(exponent - 1, x.dtype)
    result = fma(q, half_scale, half_scale - 0.5) * 2
    return (abs(x) < float(x.dtype.finfo.eps) / 4).where(x, result)


def exp2(x: Value) -> Value:
    limit = 2 * x.dtype.finfo.maxexp - 8
    x = at_most(at_least(x, -limit), limit)
    multiple, exponent = nearest_multiple(x, 1)
    return scaled(exp((x - multiple) * math.log(2)), multiple, exponent)


@unless_inlined
def tanh(x: Value) -> Value:
    _, exponent, q = _split_exp(at_most(abs(x), 20) * 2)
    scale = power_of_two(exponent, x.dtype)
    grown = fma(q, scale, scale - 1)
    return copy_sign(grown / (grown + 2), x)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _split_log(x: Value) -> tuple[Value, Value]:
    """(e, y) such that log(x) = e * log(2) + y, for a positive, normal, finite x."""
    exponent, f = split_exponent(x)
    # log(1 + f) = 2 atanh(s) = 2s + s * series, and 2s = f - s * f keeps the large term exact.
    s = f / (f + 2)
    series = s * s * polynomial(s * s, coefficients.LOG[x.dtype])
    return exponent, fma(s, series - f, f)


def _with_log_specials(x: Value, result: Value) -> Value:
    result = (x < math.inf).where(result, x)
    too_small = x < float(x.dtype.finfo.tiny)
    return too_small.where((x < 0).where(math.nan, x.like(-math.inf)), result)


def _log_of_normal(x: Value, correction: Value | None = None) -> Value:
    head, tail = LOG_2[x.dtype]
    exponent, rest = _split_log(x)
    small = exponent * tail if correction is None else fma(exponent, tail, correction)
    return fma(exponent, head, rest + small)


@unless_inlined
def log(x: Value) -> Value:
    return _with_log_specials(x, _log_of_normal(x))


def log2(x: Value) -> Value:
    exponent, rest = _split_log(x)
    return _with_log_specials(x, fma(rest, 1 / math.log(2), exponent))


@unless_inlined
def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return rounded.eq(1).where(x, _with_log_specials(rounded, _log_of_normal(rounded, lost)))


def _power_of_positive(x: Value, y: Value) -> Value:
    """exp magnifies the rounding error of y * log(x) by that product, so it needs more bits."""
    if x.dtype is F32:
        return exp(y.to(F64) * log(x.to(F64))).to(F32)
    (high, low), (least, most) = double_words.log(x), _EXP_RANGE[F64]
    product = double_words.multiply(double_words.DoubleWord(_with_log_specials(x, high), low), y)
    clamped = at_most(at_least(product.high, least), most)
    low = clamped.eq(product.high).where(product.low, 0)
    return double_words.exp(double_words.DoubleWord(clamped, low))


def power(x: Value, y: Value) -> Value:
    b, size = x.builder, _power_of_positive(abs(x), y)
    is_whole = b.apply("floor", y).eq(y)
    is_odd = is_whole & b.apply("floor", y * 0.5).ne(y * 0.5)
    result = (is_negative(x) & is_odd).where(-size, size)
    result = ((x < 0) & ~is_whole & ~is_infinite(x)).where(math.nan, result)
    return (y.eq(0) | x.eq(1) | (x.eq(-1) & is_infinite(y))).where(1, result)


def cbrt(x: Value) -> Value:
    if x.dtype is F32:
        return copy_sign(exp(log(abs(x).to(F64)) * (1 / 3)).to(F32), x)
    # Far from 1 it is scaled, so that a GPU's subnormals work and the cube's error is not lost.
    is_tiny, is_huge = abs(x) < 2.0**-600, abs(x) > 2.0**600
    size = abs(x) * is_tiny.where(2.0**300, is_huge.where(2.0**-300, x.like(1)))
    root = exp(log(size) * (1 / 3))
    square = root * root
    rest = fma(-fma(root, root, -square), root, fma(-square, root, size))
    root = root + rest / (3 * square)  # One step of Newton's method.
    root = root * is_tiny.where(2.0**-100, is_huge.where(2.0**100, x.like(1)))
    return is_infinite(x).where(x, copy_sign(x.eq(0).where(0, root), x))


def erf(x: Value) -> Value:
    size = at_most(abs(x), 4 if x.dtype is F32 else 6)
    near_zero = fma(split_polynomial(size * size, coefficients.ERF[x.dtype]), size, size)
    _, exponent, q = _split_exp(split_polynomial(size - 1, coefficients.LOG_ERFC[x.dtype]))
    scale = power_of_two(exponent, x.dtype)
    return copy_sign((size >= 1).where(1 - fma(q, scale, scale), near_zero), x)
