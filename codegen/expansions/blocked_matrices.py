"""A GPU's factorisations and triangular solves: tiles on the diagonal, and products for the rest.

All matrices are [batch, rows, columns]. A loop's steps have one shape, with masks for what is done,
so that they share their kernels. Large matrices are halved first, which bounds that wasted work.
"""

import functools
from collections.abc import Callable, Sequence

from jax_kiln.codegen.expansions.sorts import take_along
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.contraction import DotNumbers
from jax_kiln.hlo.ops.indexing import GatherNumbers
from jax_kiln.support.integers import power_of_two_above, round_up

TALLEST_PANEL = 16384
"""A block of threads holds all rows of the columns that it factorises."""

_TILE = 64
_LARGEST_LOOP = 1024
_FEWEST_RIGHT_SIDES, _MOST_RIGHT_SIDES = 8, 32  # In one tile.
_ENOUGH_TILES = 128
_PANEL_BYTES = 32 << 10

Arrays = Sequence[Instruction]


def transposed(b: Builder, x: Instruction) -> Instruction:
    *batch, rows, columns = range(x.shape.rank)
    return b.transpose(x, [*batch, columns, rows])


def lower_or(b: Builder, x: Instruction, other: Instruction | int = 0) -> Instruction:
    """`x` on and below the diagonal, and `other` above it."""
    return b.select(b.compare(b.iota(x.dims, 1), "GE", b.iota(x.dims, 2)), x, other)


def take_rows(b: Builder, x: Instruction, rows: Instruction) -> Instruction:
    by_row = GatherNumbers((2,), (1,), (1,), 2, (0,), (0,))
    return b.make("gather", [x, rows], numbers=by_row, sizes=(1, 1, x.dims[2]))


def _product(b: Builder, x: Instruction, y: Instruction) -> Instruction:
    numbers = DotNumbers((2,), (1,), (0,), (0,))
    return b.make("dot", [x, y], x.shape, numbers=numbers, precision="highest")


def less_product(b: Builder, c: Instruction, x: Instruction, y: Instruction) -> Instruction:
    return b.apply("subtract", c, _product(b, x, y))


def _padded(b: Builder, a: Instruction) -> Instruction:
    """To whole tiles, with more of the identity matrix."""
    n, more = a.dims[1], -a.dims[1] % _TILE
    larger = b.pad(b.pad(a, 1, 0, more), 2, 0, more)
    rows, columns = b.iota(larger.dims, 1), b.iota(larger.dims, 2)
    is_new = b.apply("and", b.compare(rows, "EQ", columns), b.compare(rows, "GE", n))
    return b.select(is_new, 1, larger) if more else a


def _halves(b: Builder, x: Instruction, dim: int) -> Arrays:
    middle = round_up(x.dims[dim] // 2, _TILE)
    return b.slice(x, dim, 0, middle), b.slice(x, dim, middle, x.dims[dim])


def solve_in_chunks(
    b: Builder, lower: Instruction, rhs: Instruction, is_unit: bool, width: int
) -> Instruction:
    """Forward substitution in one kernel, which takes `width` right-hand sides at a time."""
    (batch, n, count), unit = rhs.dims, "-unit" * is_unit
    if width == 1:
        vectors = b.make("eliminate", [transposed(b, rhs), lower], method=f"substitute{unit}")
        return transposed(b, vectors)
    whole = b.pad(rhs, 2, 0, -count % width)
    chunks = b.transpose(b.reshape(whole, (batch, n, whole.dims[2] // width, width)), (0, 2, 1, 3))
    solved = b.make("eliminate", [chunks, lower], method=f"solve{unit}")
    return b.slice(b.reshape(b.transpose(solved, (0, 2, 1, 3)), whole.dims), 2, 0, count)


def _solve_in_tiles(b: Builder, lower: Instruction, rhs: Instruction, is_unit: bool) -> Instruction:
    batch, _, count = rhs.dims
    share = power_of_two_above(max(batch * count // _ENOUGH_TILES, _FEWEST_RIGHT_SIDES))
    return solve_in_chunks(b, lower, rhs, is_unit, max(min(count, share, _MOST_RIGHT_SIDES), 2))


def _eliminated(
    b: Builder, x: Instruction, start: Instruction, columns: Instruction, rows: Instruction
) -> Instruction:
    """With `rows` from `start` on, and less their product with `columns` below: one kernel."""
    (batch, n, count), row = x.dims, b.iota(x.dims, 1)
    repeated = b.reshape(b.broadcast(rows, (batch, n // _TILE, _TILE, count), (0, 2, 3)), x.dims)
    is_below = b.compare(row, "GE", b.apply("add", start, _TILE))
    done = b.select(b.compare(row, "LT", start), x, repeated)
    return b.select(is_below, less_product(b, x, columns, rows), done)


def solve_by_halves(
    b: Builder,
    lower: Instruction,
    rhs: Instruction,
    solve_half: Callable[[Instruction, Instruction], Instruction],
) -> Instruction:
    (first, _), (below, last) = (_halves(b, x, 2) for x in _halves(b, lower, 1))
    top, bottom = _halves(b, rhs, 1)
    top = solve_half(first, top)
    return b.concatenate([top, solve_half(last, less_product(b, bottom, below, top))], 1)


def solve(b: Builder, lower: Instruction, rhs: Instruction, is_unit: bool = False) -> Instruction:
    """Forward substitution. What is above the diagonal of `lower` is ignored."""
    if (n := lower.dims[1]) <= _TILE:
        return _solve_in_tiles(b, lower, rhs, is_unit)
    if n > _LARGEST_LOOP:
        return solve_by_halves(b, lower, rhs, functools.partial(solve, b, is_unit=is_unit))

    def step(b: Builder, number: Instruction, lower: Instruction, x: Instruction) -> Arrays:
        start = b.apply("multiply", number, _TILE)
        columns = b.dynamic_slice(lower, 2, start, _TILE)
        corner, rows = (b.dynamic_slice(each, 1, start, _TILE) for each in (columns, x))
        return lower, _eliminated(b, x, start, columns, _solve_in_tiles(b, corner, rows, is_unit))

    state = _padded(b, lower), b.pad(rhs, 1, 0, -n % _TILE)
    return b.slice(b.repeat(state[1].dims[1] // _TILE, state, step)[1], 1, 0, n)


def cholesky(b: Builder, a: Instruction) -> Instruction:
    """From the lower triangle. Where it breaks down, the diagonal has NaN."""
    if (n := a.dims[1]) <= _TILE:
        return b.make("eliminate", [a], method="cholesky")
    if n > _LARGEST_LOOP:
        (first, _), (below, last) = (_halves(b, x, 2) for x in _halves(b, a, 1))
        first = cholesky(b, first)
        across = solve(b, first, transposed(b, below))
        below = transposed(b, across)
        bottom = b.concatenate([below, cholesky(b, less_product(b, last, below, across))], 2)
        return b.concatenate([b.pad(first, 2, 0, n - first.dims[2]), bottom], 1)

    def step(b: Builder, number: Instruction, upper: Instruction) -> Arrays:
        start = b.apply("multiply", number, _TILE)
        rows = b.dynamic_slice(upper, 1, start, _TILE)
        corner = cholesky(b, transposed(b, b.dynamic_slice(rows, 2, start, _TILE)))
        rows = solve(b, corner, rows)
        return [_eliminated(b, upper, start, transposed(b, rows), rows)]

    upper = transposed(b, _padded(b, a))
    (upper,) = b.repeat(upper.dims[1] // _TILE, [upper], step)
    return lower_or(b, b.slice(b.slice(transposed(b, upper), 1, 0, n), 2, 0, n))


def _lu_by_panels(b: Builder, a: Instruction, first_row: Instruction, widths: list[int]) -> Arrays:
    """As the op `eliminate` does it. Each of `widths` cuts the panels of the one before."""
    if not widths:
        return b.unpack(b.make("eliminate", [a, first_row], method="lu"))
    (batch, m, n), (width, *narrower) = a.dims, widths

    def step(b: Builder, number: Instruction, *state: Instruction) -> Arrays:
        (a, order, pivots, first_row), column = state, b.apply("multiply", number, width)
        row = b.apply("add", first_row, column)
        panel, moves, own = _lu_by_panels(b, b.dynamic_slice(a, 2, column, width), row, narrower)

        def is_beyond(x: Instruction, dim: int, start: Instruction) -> Instruction:
            return b.compare(b.iota(x.dims, dim), "GE", b.apply("add", start, width))

        rows, rest = (take_rows(b, a, x) for x in (b.dynamic_slice(moves, 1, row, width), moves))
        upper = solve(b, b.dynamic_slice(panel, 1, row, width), rows, is_unit=True)
        is_left = b.apply("and", is_beyond(rest, 1, row), is_beyond(rest, 2, column))
        rest = b.select(is_left, less_product(b, rest, panel, upper), rest)
        rest = b.dynamic_update(rest, b.select(is_beyond(rows, 2, column), upper, rows), 1, row)
        pivots = b.dynamic_update(pivots, own, 1, column)
        return (
            b.dynamic_update(rest, panel, 2, column),
            take_along(b, order, moves, 1),
            pivots,
            first_row,
        )

    state = [a, b.iota((batch, m), 1), b.full(0, S32, (batch, n)), first_row]
    return b.repeat(n // width, state, step)[:3]


def _in_panels(b: Builder, a: Instruction) -> tuple[Instruction, list[int]]:
    """With zeros to fill whole panels, which change no pivot or reflection, and their widths."""
    _, m, n = a.dims
    width = max(_PANEL_BYTES // a.dtype.itemsize // power_of_two_above(max(m, n)), 2)
    widths = [] if n <= width else [_TILE, width] if n > 2 * _TILE > 2 * width else [width]
    columns = max(round_up(n, max(widths, default=1)), 2)
    return b.pad(b.pad(a, 1, 0, max(columns - m, 0)), 2, 0, columns - n), widths


def lu(b: Builder, a: Instruction) -> Arrays:
    """Both factors in one matrix, and the row that each was swapped with, as LAPACK has them."""
    (_, m, n), (padded, widths) = a.dims, _in_panels(b, a)
    factors, _, pivots = _lu_by_panels(b, padded, b.full(0, S32), widths)
    return b.slice(b.slice(factors, 1, 0, m), 2, 0, n), b.slice(pivots, 1, 0, min(m, n))


def _reflectors(b: Builder, panel: Instruction, first_row: Instruction) -> Arrays:
    """Householder's vectors with their leading ones, and the factor that goes with each."""
    rows, diagonal = b.iota(panel.dims, 1), b.apply("add", b.iota(panel.dims, 2), first_row)
    below = b.select(b.compare(rows, "GT", diagonal), panel, 0)
    vectors = b.select(b.compare(rows, "EQ", diagonal), 1, below)
    factors = b.apply("divide", 2, b.sum(b.apply("multiply", vectors, vectors), [1]))
    return vectors, b.select(b.compare(b.sum(b.apply("abs", below), [1]), "EQ", 0), 0, factors)


def _reflected(
    b: Builder, a: Instruction, vectors: Instruction, factors: Instruction
) -> Instruction:
    """By each vector in turn. A triangular solve finds how much of each to take away."""

    def shares(x: Instruction) -> Instruction:
        products = _product(b, transposed(b, vectors), x)
        return b.apply("multiply", products, b.broadcast(factors, products.dims, (0, 1)))

    return less_product(b, a, vectors, solve(b, shares(vectors), shares(a), is_unit=True))


def _qr_by_panels(
    b: Builder, a: Instruction, first_row: Instruction, widths: list[int]
) -> Instruction:
    if not widths:
        return b.make("eliminate", [a, first_row], method="qr")
    width, *narrower = widths

    def step(b: Builder, number: Instruction, a: Instruction, first_row: Instruction) -> Arrays:
        column = b.apply("multiply", number, width)
        row = b.apply("add", first_row, column)
        panel = _qr_by_panels(b, b.dynamic_slice(a, 2, column, width), row, narrower)
        is_later = b.compare(b.iota(a.dims, 2), "GE", column)
        rest = b.select(is_later, _reflected(b, a, *_reflectors(b, panel, row)), a)
        return b.dynamic_update(rest, panel, 2, column), first_row

    return b.repeat(a.dims[2] // width, [a, first_row], step)[0]


def qr(b: Builder, a: Instruction) -> Arrays:
    """R with Householder's vectors below it, and their factors, as LAPACK has them."""
    (_, m, n), (padded, widths), zero = a.dims, _in_panels(b, a), b.full(0, S32)
    packed = b.slice(b.slice(_qr_by_panels(b, padded, zero, widths), 1, 0, m), 2, 0, n)
    return packed, _reflectors(b, b.slice(packed, 2, 0, min(m, n)), zero)[1]


def householder_product(b: Builder, packed: Instruction, factors: Instruction) -> Instruction:
    """The first columns of Q, from what `qr` gives. The last reflection is applied first."""
    count, dims = factors.dims[1], packed.dims
    width = max(min(count, _TILE), 2)
    vectors, _ = _reflectors(b, b.slice(packed, 2, 0, count), b.full(0, S32))
    pairs = (vectors, 2), (factors, 1)
    backwards = [b.reverse(b.pad(x, dim, 0, -count % width), dim) for x, dim in pairs]

    def step(b: Builder, number: Instruction, q: Instruction, *given: Instruction) -> Arrays:
        start = b.apply("multiply", number, width)
        vectors, factors = (b.dynamic_slice(x, x.shape.rank - 1, start, width) for x in given)
        return _reflected(b, q, vectors, factors), *given

    identity = b.convert(b.compare(b.iota(dims, 1), "EQ", b.iota(dims, 2)), packed.dtype)
    return b.repeat(backwards[1].dims[1] // width, [identity, *backwards], step)[0]
