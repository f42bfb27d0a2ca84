"""FFTs as whole rows or as Stockham stages, and by Bluestein's method for large primes."""

import math
from typing import NamedTuple

import numpy as np

from jax_kiln.codegen.target import Target
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.ops.fourier import radices_of
from jax_kiln.support.integers import power_of_two_above

_FEWEST_ROWS = 16
_LARGEST_UNSCALED_RADIX = 13
_SHORTEST_HALVED = 32
_MOST_ROW_BYTES = 32 << 10  # Twice 16 such rows are to stay in one core's cache.
_MOST_TILE_BYTES = 64 << 10  # A quarter of a multiprocessor's registers.
_FEWEST_COLUMNS = 4


class Planes(NamedTuple):
    real: Instruction
    imag: Instruction

    def swapped(self) -> "Planes":
        """Swapping the parts before and after turns a forward transform into an inverse one."""
        return Planes(self.imag, self.real)


def _table(b: Builder, values: Array, dtype: dtypes.DType) -> Planes:
    return Planes(*(b.constant(part.astype(dtype.numpy)) for part in (values.real, values.imag)))


def _times(b: Builder, z: Planes, factors: Planes, dim: int) -> Planes:
    real, imag = (b.broadcast(part, z.real.dims, [dim]) for part in factors)
    return Planes(
        b.apply("subtract", b.apply("multiply", z.real, real), b.apply("multiply", z.imag, imag)),
        b.apply("add", b.apply("multiply", z.real, imag), b.apply("multiply", z.imag, real)),
    )


def _forward(b: Builder, z: Planes, dim: int, target: Target) -> Planes:
    radices = radices_of(z.real.dims[dim])
    if radices is not None and max(radices, default=1) <= _LARGEST_UNSCALED_RADIX:
        return _in_stages(b, z, dim, radices, target)
    # The steps are far larger or smaller than the input, which must not be near either limit.
    scale, inverse = _scales(b, z, dim)
    z = Planes(*(b.apply("multiply", part, inverse) for part in z))
    z = _in_stages(b, z, dim, radices, target) if radices else _bluestein(b, z, dim, target)
    return Planes(*(b.apply("multiply", part, scale) for part in z))


def _suits_whole_rows(x: Instruction, dim: int, target: Target) -> bool:
    length = x.dims[dim]
    nbytes = 2 * x.dtype.itemsize * length
    if target.has_fast_threads:
        return x.shape.size >= _FEWEST_ROWS * length and nbytes <= _MOST_ROW_BYTES
    # A tile's sides are powers of two, and one of columns needs several to fill a memory sector.
    together = 1 if math.prod(x.dims[dim + 1 :]) == 1 else _FEWEST_COLUMNS
    return length == power_of_two_above(length) and together * nbytes <= _MOST_TILE_BYTES


def _in_stages(b: Builder, z: Planes, dim: int, radices: list[int], target: Target) -> Planes:
    length, dtype = z.real.dims[dim], dtypes.complex_of(z.real.dtype)
    if len(radices) > 1 and _suits_whole_rows(z.real, dim, target):
        roots = b.constant(np.exp(-2j * np.pi * np.arange(length) / length).astype(dtype.numpy))
        whole = b.make("fft-rows", [b.apply("complex", *z), roots], dimension=dim)
        return Planes(b.apply("real", whole), b.apply("imag", whole))
    span = 1
    for radix in radices:
        turns = np.outer(np.arange(radix), np.arange(span)) / (radix * span)
        twiddles = np.exp(-2j * np.pi * turns).astype(dtype.numpy)
        z = Planes(*b.unpack(b.make("fft-stage", [*z, b.constant(twiddles)], dimension=dim)))
        span *= radix
    return z


def _inverse(b: Builder, z: Planes, dim: int, target: Target) -> Planes:
    """Without the division by the length."""
    return _forward(b, z.swapped(), dim, target).swapped()


def _scales(b: Builder, z: Planes, dim: int) -> tuple[Instruction, Instruction]:
    """For each transform, a power of two near its largest element, and the inverse of that."""
    dtype, others = z.real.dtype, [d for d in range(z.real.shape.rank) if d != dim]
    unit, one = 1 << dtype.finfo.nmant, (dtype.finfo.maxexp - 1) << dtype.finfo.nmant
    sizes = b.apply("maximum", *(b.bitcast(b.apply("abs", part), dtype.storage) for part in z))
    maximum = b.binary_function("maximum", dtype.storage)
    top = b.make("reduce", [sizes, b.full(unit, sizes.dtype)], called=[maximum], dimensions=(dim,))
    code = b.apply("and", b.apply("minimum", top, 2 * one - unit), 2 * one + unit)
    scale, inverse = (b.bitcast(x, dtype) for x in (code, b.apply("subtract", 2 * one, code)))
    return b.broadcast(scale, z.real.dims, others), b.broadcast(inverse, z.real.dims, others)


def _bluestein(b: Builder, z: Planes, dim: int, target: Target) -> Planes:
    """A transform of any length is a convolution with a chirp, padded to a power of two."""
    length, dtype = z.real.dims[dim], z.real.dtype
    padded = power_of_two_above(2 * length - 1)
    chirp = np.exp(-1j * np.pi * (np.arange(length, dtype=np.int64) ** 2 % (2 * length)) / length)
    kernel = np.zeros(padded, complex)
    kernel[:length], kernel[-length + 1 :] = chirp.conj() / padded, chirp[:0:-1].conj() / padded
    z = _times(b, z, _table(b, chirp, dtype), dim)
    z = _forward(b, Planes(*(b.pad(part, dim, 0, padded - length) for part in z)), dim, target)
    spectrum = _forward(b, _table(b, kernel, dtype), 0, target)
    z = _inverse(b, _times(b, z, spectrum, dim), dim, target)
    z = Planes(*(b.slice(part, dim, 0, length) for part in z))
    return _times(b, z, _table(b, chirp, dtype), dim)


def _mirrored(b: Builder, z: Planes, dim: int, factors: Array) -> Planes:
    """z + m + factors * (z - m), where m is the conjugate of z reversed."""
    real, imag = (b.reverse(part, dim) for part in z)
    even = b.apply("add", z.real, real), b.apply("subtract", z.imag, imag)
    odd = Planes(b.apply("subtract", z.real, real), b.apply("add", z.imag, imag))
    turned = _times(b, odd, _table(b, factors, real.dtype), dim)
    return Planes(*(b.apply("add", *pair) for pair in zip(even, turned, strict=True)))


def _half_turn(length: int) -> Array:
    """-i * exp(-2 pi i * k / length), for k up to half the length. Both ends are exact."""
    factors = -1j * np.exp(-2j * np.pi * np.arange(length // 2 + 1) / length)
    factors[-1] = 1j
    return factors


def _is_halved(length: int) -> bool:
    return length % 2 == 0 and length >= _SHORTEST_HALVED


def _real_forward(b: Builder, x: Instruction, dim: int, target: Target) -> Planes:
    """Neighbours pair up as complex numbers, for a transform of half the length."""
    length = x.dims[dim]
    if not _is_halved(length):
        whole = _forward(b, Planes(x, b.apply("imag", x)), dim, target)
        return Planes(*(b.slice(part, dim, 0, length // 2 + 1) for part in whole))
    z = _forward(b, Planes(*(b.slice(x, dim, n, length, 2) for n in (0, 1))), dim, target)
    wrapped = (b.concatenate([part, b.slice(part, dim, 0, 1)], dim) for part in z)
    halved = Planes(*(b.apply("multiply", part, 0.5) for part in wrapped))
    return _mirrored(b, halved, dim, _half_turn(length))


def _real_inverse(b: Builder, z: Planes, dim: int, length: int, target: Target) -> Instruction:
    stored = np.arange(z.real.dims[dim])
    weights = np.where((stored == 0) | (2 * stored == length), 1, 2).astype(z.real.dtype.numpy)
    twice = b.broadcast(b.constant(weights), z.real.dims, [dim])
    # The first and middle terms are real by symmetry, whatever their imaginary parts hold.
    z = Planes(z.real, b.select(b.compare(twice, "EQ", 1), 0, z.imag))
    if _is_halved(length):
        packed = _mirrored(b, z, dim, _half_turn(length).conj())
        z = _inverse(b, Planes(*(b.slice(x, dim, 0, length // 2) for x in packed)), dim, target)
        pairs = b.concatenate([b.reshape(part, (*part.dims, 1)) for part in z], dim + 1)
        return b.reshape(pairs, (*z.real.dims[:dim], length))
    # The missing half of the spectrum mirrors the stored one, so count those terms twice.
    parts = (b.apply("multiply", part, twice) for part in z)
    padded = Planes(*(b.pad(part, dim, 0, length - len(stored)) for part in parts))
    return _inverse(b, padded, dim, target).real


def expand(b: Builder, x: Instruction, target: Target) -> Instruction:
    (operand,), kind, lengths = x.operands, x["kind"], x["lengths"]
    z = Planes(b.apply("real", operand), b.apply("imag", operand))
    *others, last = range(x.shape.rank - len(lengths), x.shape.rank)
    if kind in ("FFT", "RFFT"):
        z = (
            _forward(b, z, last, target)
            if kind == "FFT"
            else _real_forward(b, operand, last, target)
        )
        for dim in reversed(others):
            z = _forward(b, z, dim, target)
        return b.apply("complex", *z)
    for dim in others:
        z = _inverse(b, z, dim, target)
    size = float(np.prod(lengths))
    if kind == "IRFFT":
        return b.apply("divide", _real_inverse(b, z, last, lengths[-1], target), size)
    z = _inverse(b, z, last, target)
    return b.apply("complex", *(b.apply("divide", part, size) for part in z))
