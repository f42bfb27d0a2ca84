"""Fourier transforms."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.maths import complex_numbers as cx
from jax_kiln.hlo.maths.floats import fma
from jax_kiln.hlo.maths.roots import roots_of_unity
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require
from jax_kiln.hlo.ops.movement import replaced
from jax_kiln.hlo.ops.pointwise import narrow
from jax_kiln.hlo.scalar import KernelBuilder, Value, Write
from jax_kiln.hlo.shape import Shape, tuple_shape

_RADICES = (8, 4, 6, 2, 5, 3, 7, 11, 13, 17, 19, 23, 29, 31)


@define("fft", Category.EXPANDED, 1)
class Fft(Op):
    """Attributes: `kind` (FFT, IFFT, RFFT or IRFFT) and the `lengths` of the last dimensions."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        kind, lengths = instruction["kind"], instruction["lengths"]
        require(0 < len(lengths) <= x.shape.rank, "it has more lengths than dimensions, or none")
        require(x.dtype.part.is_float and x.dtype.is_complex != (kind == "RFFT"), "wrong type")
        batch, half = x.dims[: -len(lengths)], (*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1)
        expected = batch + (half if kind == "IRFFT" else lengths)
        require(x.dims == expected, "the lengths do not match")
        dtype = x.dtype.part if kind == "IRFFT" else dtypes.complex_of(x.dtype.part)
        return Shape(dtype, batch + (half if kind == "RFFT" else lengths))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        if instruction.shape.size == 0:
            return np.zeros(instruction.dims, instruction.dtype.numpy)
        lengths = instruction["lengths"]
        transform = getattr(np.fft, instruction["kind"].lower() + "n")
        x = args[0].astype(np.promote_types(args[0].dtype, np.float64))
        return narrow(transform(x, lengths, range(-len(lengths), 0)), instruction.dtype)


def radices_of(length: int, first: Sequence[int] = ()) -> list[int] | None:
    """The stages of a transform, or None if its length has too large a prime factor.

    It prefers the radices that are `first`.
    """
    radices = []
    for radix in (*first, *_RADICES):
        while length % radix == 0 and (radix, length % 32) != (8, 16):  # 4 * 4 beats 8 * 2.
            radices.append(radix)
            length //= radix
    return radices if length == 1 else None


def rotated(z: Value, by: Value) -> Value:
    real = fma(z.real, by.real, -(z.imag * by.imag))
    return z.builder.complex(real, fma(z.real, by.imag, z.imag * by.real))


def _turned(z: Value, numerator: int, denominator: int) -> Value:
    """z * exp(-2 pi i * numerator / denominator). Quarter turns need no multiplying."""
    quarters, rest = divmod(4 * numerator, denominator)
    if rest:
        return rotated(z, z.like(complex(roots_of_unity(numerator, denominator))))
    for _ in range(quarters % 4):
        z = z.builder.complex(z.imag, -z.real)
    return z


def _prime_butterfly(points: Sequence[Value]) -> list[Value]:
    """Results p and n - p share their sums of cosines and of sines."""
    n, first = len(points), points[0]
    if n == 2:
        return [cx.add(*points), cx.subtract(*points)]
    pairs = [(points[q], points[n - q]) for q in range(1, n // 2 + 1)]
    sums, differences = ([op(*pair) for pair in pairs] for op in (cx.add, cx.subtract))
    results = [functools.reduce(cx.add, sums, first)] * n
    for p in range(1, n // 2 + 1):
        turns = roots_of_unity(-p * np.arange(1, n // 2 + 1), n).astype(complex).tolist()
        even = _weighted_sum(sums, [turn.real for turn in turns], first)
        sines = _weighted_sum(differences, [turn.imag for turn in turns], first.like(0))
        odd = _turned(sines, 1, 4)
        results[p], results[n - p] = cx.add(even, odd), cx.subtract(even, odd)
    return results


def _weighted_sum(terms: Sequence[Value], weights: Sequence[float], total: Value) -> Value:
    for z, weight in zip(terms, weights, strict=True):
        total = z.builder.complex(fma(z.real, weight, total.real), fma(z.imag, weight, total.imag))
    return total


def butterfly(points: Sequence[Value]) -> list[Value]:
    """A small forward transform, by decimation in time on its smallest prime factor."""
    n = len(points)
    if n == 1:
        return list(points)
    factor = next(f for f in range(2, n + 1) if n % f == 0)
    parts, results = [butterfly(points[q::factor]) for q in range(factor)], list(points)
    for k in range(n // factor):
        terms = [_turned(part[k], q * k, n) for q, part in enumerate(parts)]
        results[k :: n // factor] = _prime_butterfly(terms)
    return results


@define("fft-stage", Category.WHOLE, 3)
class FftStage(Op):
    """kiln's own: one stage of a forward Stockham transform along `dimension`.

    Operands: real parts, imaginary parts, and twiddle factors of shape [radix, span]. It combines
    `radix` transforms of length `span` into one. Results are real parts and imaginary parts.
    """

    def infer(self, instruction: Instruction) -> Shape:
        real, imag, twiddles = instruction.operands
        require(real.dims == imag.dims and twiddles.shape.rank == 2, "wrong operand shapes")
        require(real.dims[instruction["dimension"]] % twiddles.shape.size == 0, "wrong radix")
        return tuple_shape([real.shape, imag.shape])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        dim, (radix, span) = instruction["dimension"], args[2].shape
        z = np.moveaxis(args[0].astype(np.float64) + 1j * args[1], dim, -1)
        mixed = np.fft.fft(z.reshape(*z.shape[:-1], radix, -1, span) * args[2][:, None], axis=-3)
        result = np.moveaxis(mixed.swapaxes(-3, -2).reshape(z.shape), -1, dim)
        return result.real.astype(args[0].dtype), result.imag.astype(args[0].dtype)

    def flops(self, instruction: Instruction) -> int:
        real, _, twiddles = instruction.operands
        return 5 * real.shape.size * (twiddles.dims[0] - 1).bit_length()

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        real, imag, twiddles = instruction.operands
        dim, (radix, span) = instruction["dimension"], twiddles.dims
        length = real.dims[dim]
        grid = b.axes([length // (radix * span), span, *real.dims[:dim], *real.dims[dim + 1 :]])
        group, k, index = grid[0], grid[1], (*grid[2 : dim + 2], grid[0], *grid[dim + 2 :])
        points = []
        for q in range(radix):
            source = replaced(index, dim, group * span + k + q * (length // radix))
            z = b.complex(b.read(real, source), b.read(imag, source))
            points.append(rotated(z, b.read(twiddles, (b.index(q), k))) if q and span > 1 else z)
        writes = []
        for p, z in enumerate(butterfly(points)):
            target = replaced(index, dim, group * (span * radix) + k + p * span)
            writes += [Write(0, target, z.real), Write(1, target, z.imag)]
        b.write(grid, writes)


@define("fft-rows", Category.WHOLE, 2)
class FftRows(Op):
    """kiln's own: a whole forward transform along `dimension`, for rows that fit in a cache.

    The second operand has exp(-2 pi i * n / length) for each position n.
    """

    def infer(self, instruction: Instruction) -> Shape:
        z, roots = instruction.operands
        require(z.dtype.is_complex and roots.dtype is z.dtype, "wrong type")
        require(roots.dims == (z.dims[instruction["dimension"]],), "wrong number of roots")
        require(roots.dims[0] > 1 and radices_of(roots.dims[0]), "the length has no stages")
        return z.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        wide = args[0].astype(np.complex128)
        return narrow(np.fft.fft(wide, axis=instruction["dimension"]), instruction.dtype)

    def flops(self, instruction: Instruction) -> int:
        return 5 * instruction.shape.size * (instruction.operands[1].dims[0] - 1).bit_length()

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        (z, roots), grid = instruction.operands, b.axes(instruction.dims)
        row = grid[instruction["dimension"]]
        b.write(grid, [Write(0, grid, b.fourier(row, b.read(z, grid), b.read(roots, (row,))))])
