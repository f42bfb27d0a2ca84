"""Factorisations and triangular solves on a GPU: a task keeps one matrix in its registers.

A tile cannot be indexed. So at each step the threads that have its row or column pass that on
through shared memory, and then all update every element under a mask.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute_nest
from jax_kiln.codegen.kernel.values import (
    Elimination,
    Load,
    mask_of,
    only,
    results_of,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Barrier, Block
from jax_kiln.codegen.schedule.recipes import in_one_tile
from jax_kiln.codegen.schedule.thread_blocks import BlockWriter
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.dtypes import S32, DType
from jax_kiln.hlo.maths.floats import copy_sign, fma
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import power_of_two_above
from jax_kiln.support.records import record

_BYTES_PER_WARP = 2048
_MOST_WARPS = 16
_FEW = 256

Line = Callable[[Value], Value]
"""Gives a row's or column's element at a position."""


class Matrices(NamedTuple):
    nest: Nest
    fold: Elimination


@record
class EliminationSchedule:
    warps: int


def match(nest: Nest, target: Target) -> Matrices | None:
    return next((Matrices(nest, fold) for fold in only(Elimination, nest.values)), None)


def schedules(m: Matrices) -> Iterator[EliminationSchedule]:
    """Few matrices take more warps each, since their steps can only wait for each other."""
    elements = math.prod(power_of_two_above(x.extent) for x in m.fold.axes[:2])
    is_few = volume(m.nest.grid) <= _FEW * volume(m.fold.axes[:2])
    usual = elements * m.fold.args[0].dtype.itemsize * (4 if is_few else 1) // _BYTES_PER_WARP
    counts = (min(max(usual * n // 2, 1), _MOST_WARPS) for n in (2, 1, 4))
    return map(EliminationSchedule, dict.fromkeys(counts))


class _Task:
    """`i` and `j` are the matrix's row and column, and `a` is its element."""

    def __init__(self, fold: Elimination, p: ProgramBuilder) -> None:
        self.p, self.b, (self.i, self.j) = p, builder_of(fold), fold.axes[:2]
        sides = enumerate(fold.axes[:2])
        self.blocks = {x: Block(x, power_of_two_above(x.extent), n) for n, x in sides}
        self.a = self.kept(fold.args[0], self.i, self.j)

    def store(self, stores: list[Store]) -> None:
        free = mask_of(x for store in stores for x in store.inputs())
        nest = Nest(tuple(axis for axis in self.blocks if axis.free & free), stores)
        self.p.add(in_one_tile(nest, self.blocks))

    def assign(self, *pairs: tuple[Load, Value]) -> None:
        self.store([Store(tile.buffer, tile.offset, (value,)) for tile, value in pairs])

    def tile(self, dtype: DType, *axes: Value) -> Load:
        offset = flat_index(axes, self.b)
        return self.b.node(Load, dtype, (offset,), self.p.local(dtype, volume(axes)), ())

    def kept(self, value: Value, *axes: Value) -> Load:
        """A new tile that holds `value` as it is now."""
        self.assign((tile := self.tile(value.dtype, *axes), value))
        return tile

    def picked(self, x: Value, axis: Value, position: Value) -> Load:
        """`x` at one position of `axis`, by a sum of one term. It may be of any length."""
        zero = x.like(-0.0)
        total = self.b.total("add", axis.to(S32).eq(position).where(x, zero), zero, (axis,))
        return self.kept(total, *(each for each in self.blocks if each.free & total.free))

    def passed_on(self, x: Value, step: Value, is_chosen: Value, along: Value) -> Line:
        """A line of `x`, for after the next `wait`. Steps alternate between two places, so that
        one barrier each is enough."""
        shared, first = self.p.shared(x.dtype, 2 * (along.high + 1)), step % 2 * (along.high + 1)
        self.store([Store(shared, first + along, (x,), is_chosen)])
        return lambda at: self.b.load(shared, x.dtype, first + at)

    def wait(self) -> None:
        self.p.add(Barrier())


def _cholesky(t: _Task) -> list[Value]:
    a, i, j, step = t.a, t.i.to(S32), t.j.to(S32), t.b.new_axis(t.j.extent)
    with t.p.loops((step,)):
        s = step.to(S32)
        column = t.passed_on(a, step, j.eq(s), t.i)
        t.wait()
        root = t.kept(t.b.apply("sqrt", column(step)))
        inverse = root.like(1) / root
        down = i.eq(s).where((root > 0).where(root, math.nan), column(t.i) * inverse)
        reduced = fma(-down, column(t.j) * inverse, a)
        t.assign((a, j.eq(s).where(down, (j > s).where(reduced, a))))
    return [(i >= j).where(a, 0)]


def _solve(t: _Task, fold: Elimination) -> list[Value]:
    """The triangle is read at once, so that no step waits for global memory."""
    b, x, i, n = t.b, t.a, t.i.to(S32), t.i.extent
    step, across, pitch = b.new_axis(n), fold.axes[2], n | 1
    lower = t.p.shared(x.dtype, n * pitch)
    BlockWriter(t.p).store([Store(lower, t.i * pitch + across, (fold.args[1],))], t.i, across)
    with t.p.loops((step,)):
        s = step.to(S32)
        line = t.passed_on(x, step, i.eq(s), t.j)
        t.wait()
        row = line(t.j)
        if fold.method == "solve":
            row /= b.load(lower, x.dtype, step * (pitch + 1))
        reduced = fma(-b.load(lower, x.dtype, t.i * pitch + step), row, x)
        t.assign((x, i.eq(s).where(row, (i > s).where(reduced, x))))
    return [x]


def _lu(t: _Task, first_row: Value) -> list[Value]:
    b, a, i, j, step = t.b, t.a, t.i.to(S32), t.j.to(S32), t.b.new_axis(t.j.extent)
    order, pivots, first_row = t.kept(i, t.i), t.kept(j, t.j), t.kept(first_row)
    nowhere, zero = t.i.extent, b.index(0)
    with t.p.loops((step,)):
        s = step.to(S32)
        r, column = first_row + s, t.picked(a, t.j, s)
        # As in LAPACK, NaN is the pivot only if it is on the diagonal already.
        size = (i.eq(r) | ((i > r) & column.eq(column))).where(abs(column), -1)
        largest = t.kept(b.total("max", size, -1, (t.i,)))
        first = b.total("min", size.eq(largest).where(i, nowhere), nowhere, (t.i,))
        pivot = t.kept(first.eq(nowhere).where(r, first))  # Nothing equals NaN.
        upper, lower = (t.passed_on(a, step, i.eq(row), t.j) for row in (pivot, r))
        up, down = (t.passed_on(order, step, i.eq(row), zero) for row in (pivot, r))
        t.wait()
        top, swapped = upper(step), i.eq(r).where(upper(t.j), i.eq(pivot).where(lower(t.j), a))
        factor = i.eq(pivot).where(lower(step), column) / top.eq(0).where(1, top)
        reduced = j.eq(s).where(factor, fma(-factor, upper(t.j), swapped))
        t.assign(
            (a, ((i > r) & (j >= s)).where(reduced, swapped)),
            (order, i.eq(r).where(up(zero), i.eq(pivot).where(down(zero), order))),
            (pivots, j.eq(s).where(pivot, pivots)),
        )
    return [a, order, pivots]


def _qr(t: _Task, first_row: Value) -> list[Value]:
    b, a, i, j, step = t.b, t.a, t.i.to(S32), t.j.to(S32), t.b.new_axis(t.j.extent)
    first_row = t.kept(first_row)
    with t.p.loops((step,)):
        s = step.to(S32)
        r, column = first_row + s, t.picked(a, t.j, s)
        alpha = t.picked(column, t.i, r)
        below = t.kept(b.total("max", (i > r).where(abs(column), 0), 0, (t.i,)))
        scale = b.apply("max", below, abs(alpha))  # Squares could overflow.
        scale = b.apply("min", scale, float(a.dtype.finfo.max))
        part = (i >= r).where(column / scale, 0)
        norm = scale * b.apply("sqrt", b.total("add", part * part, 0, (t.i,)))
        beta = t.kept(-copy_sign(norm, alpha))
        v = t.kept(i.eq(r).where(1, column / (alpha - beta)), t.i)
        shares = t.kept(b.total("add", (i >= r).where(v * a, 0), 0, (t.i,)), t.j)
        reflected = fma(v, shares * ((alpha - beta) / beta), a)
        is_needed = below.ne(0) & (below / (alpha - beta)).ne(0) & (i >= r) & (j >= s)
        t.assign((a, is_needed.where(j.eq(s).where(i.eq(r).where(beta, v), reflected), a)))
    return [a]


def build(m: Matrices, schedule: EliminationSchedule, p: ProgramBuilder) -> None:
    nest, fold = m
    p.program.warps = schedule.warps
    with p.parallel(tuple(axis for axis in nest.grid if axis not in fold.axes)):
        t = _Task(fold, p)
        if fold.method in ("lu", "qr"):
            results = (_lu if fold.method == "lu" else _qr)(t, fold.args[1])
        else:
            results = _cholesky(t) if fold.method == "cholesky" else _solve(t, fold)
        own = results_of(fold, nest.values)
        t.store(substitute_nest(nest, {x: results[x.position] for x in own}).stores)
