"""A GPU's factorisations and triangular solves: tiles on the diagonal, and products for the rest.

All matrices are [batch, rows, columns]. A loop's steps have one shape, with masks for what is done,
so that they share their kernels. Large matrices are halved first, which bounds that wasted work.
"""

from collections.abc import Sequence

from jax_kiln.codegen.expansions.sorts import take_along
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.contraction import DotNumbers
from jax_kiln.hlo.ops.indexing import GatherNumbers
from jax_kiln.support.integers import power_of_two_above, round_up

TALLEST_PANEL = 16384
"""A block of threads holds all rows of the columns in which it looks for pivots."""

_TILE = 64
_LARGEST_LOOP = 1024
_MOST_RIGHT_SIDES = 32  # In one tile.
_PANEL_BYTES = 32 << 10

Arrays = Sequence[Instruction]


def transposed(b: Builder, x: Instruction) -> Instruction:
    *batch, rows, columns = range(x.shape.rank)
    return b.transpose(x, [*batch, columns, rows])


def lower_or(b: Builder, x: Instruction, other: Instruction | int = 0) -> Instruction:
    """`x` on and below the diagonal, and `other` above it."""
    return b.select(b.compare(b.iota(x.dims, 1), "GE", b.iota(x.dims, 2)), x, other)


def _less_product(b: Builder, c: Instruction, x: Instruction, y: Instruction) -> Instruction:
    numbers = DotNumbers((2,), (1,), (0,), (0,))
    product = b.make("dot", [x, y], c.shape, numbers=numbers, precision="highest")
    return b.apply("subtract", c, product)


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


def _solve_in_tiles(b: Builder, lower: Instruction, rhs: Instruction, is_unit: bool) -> Instruction:
    batch, n, count = rhs.dims
    width = max(min(count, _MOST_RIGHT_SIDES), 2)
    whole = b.pad(rhs, 2, 0, -count % width)
    chunks = b.transpose(b.reshape(whole, (batch, n, whole.dims[2] // width, width)), (0, 2, 1, 3))
    solved = b.make("eliminate", [chunks, lower], method="solve-unit" if is_unit else "solve")
    return b.slice(b.reshape(b.transpose(solved, (0, 2, 1, 3)), whole.dims), 2, 0, count)


def solve(b: Builder, lower: Instruction, rhs: Instruction, is_unit: bool = False) -> Instruction:
    """Forward substitution. What is above the diagonal of `lower` is ignored."""
    if (n := lower.dims[1]) <= _TILE:
        return _solve_in_tiles(b, lower, rhs, is_unit)
    if n > _LARGEST_LOOP:
        (first, _), (below, last) = (_halves(b, x, 2) for x in _halves(b, lower, 1))
        top, bottom = _halves(b, rhs, 1)
        top = solve(b, first, top, is_unit)
        return b.concatenate(
            [top, solve(b, last, _less_product(b, bottom, below, top), is_unit)], 1
        )

    def step(b: Builder, number: Instruction, *state: Instruction) -> Arrays:
        (lower, rhs, x), start = state, b.apply("multiply", number, _TILE)
        rows = b.dynamic_slice(lower, 1, start, _TILE)
        known = b.select(b.compare(b.iota(rows.dims, 2), "LT", start), rows, 0)
        rest = _less_product(b, b.dynamic_slice(rhs, 1, start, _TILE), known, x)
        solved = _solve_in_tiles(b, b.dynamic_slice(rows, 2, start, _TILE), rest, is_unit)
        return lower, rhs, b.dynamic_update(x, solved, 1, start)

    lower, rhs = _padded(b, lower), b.pad(rhs, 1, 0, -n % _TILE)
    *_, x = b.repeat(rhs.dims[1] // _TILE, [lower, rhs, b.zeros(rhs.shape)], step)
    return b.slice(x, 1, 0, n)


def cholesky(b: Builder, a: Instruction) -> Instruction:
    """From the lower triangle. Where it breaks down, the diagonal has NaN."""
    if (n := a.dims[1]) <= _TILE:
        return b.make("eliminate", [lower_or(b, a, transposed(b, a))], method="cholesky")
    if n > _LARGEST_LOOP:
        (first, _), (below, last) = (_halves(b, x, 2) for x in _halves(b, a, 1))
        first = cholesky(b, first)
        across = solve(b, first, transposed(b, below))
        below = transposed(b, across)
        bottom = b.concatenate([below, cholesky(b, _less_product(b, last, below, across))], 2)
        return b.concatenate([b.pad(first, 2, 0, n - first.dims[2]), bottom], 1)

    def step(b: Builder, number: Instruction, a: Instruction, factor: Instruction) -> Arrays:
        start = b.apply("multiply", number, _TILE)
        rows = transposed(b, b.dynamic_slice(factor, 1, start, _TILE))
        panel = _less_product(b, b.dynamic_slice(a, 2, start, _TILE), factor, rows)
        corner = cholesky(b, b.dynamic_slice(panel, 1, start, _TILE))
        panel = transposed(b, solve(b, corner, transposed(b, panel)))
        diagonal = b.apply("add", b.iota(panel.dims, 2), start)
        panel = b.select(b.compare(b.iota(panel.dims, 1), "GE", diagonal), panel, 0)
        return a, b.dynamic_update(factor, panel, 2, start)

    a = _padded(b, a)
    _, factor = b.repeat(a.dims[1] // _TILE, [a, b.zeros(a.shape)], step)
    return b.slice(b.slice(factor, 1, 0, n), 2, 0, n)


def _lu_by_panels(b: Builder, a: Instruction, first_row: Instruction, widths: list[int]) -> Arrays:
    """As the op `eliminate` does it. Each of `widths` cuts the panels of the one before."""
    if not widths:
        return b.unpack(b.make("eliminate", [a, first_row], method="lu"))
    (batch, m, n), (width, *narrower) = a.dims, widths

    def step(b: Builder, number: Instruction, *state: Instruction) -> Arrays:
        (a, order, pivots, first_row), column = state, b.apply("multiply", number, width)
        row = b.apply("add", first_row, column)
        panel, moves, own = _lu_by_panels(b, b.dynamic_slice(a, 2, column, width), row, narrower)

        def moved(moves: Instruction) -> Instruction:
            by_row = GatherNumbers((2,), (1,), (1,), 2, (0,), (0,))
            return b.make("gather", [a, moves], numbers=by_row, sizes=(1, 1, n))

        def is_beyond(x: Instruction, dim: int, start: Instruction) -> Instruction:
            return b.compare(b.iota(x.dims, dim), "GE", b.apply("add", start, width))

        rows, rest = moved(b.dynamic_slice(moves, 1, row, width)), moved(moves)
        upper = solve(b, b.dynamic_slice(panel, 1, row, width), rows, is_unit=True)
        is_left = b.apply("and", is_beyond(rest, 1, row), is_beyond(rest, 2, column))
        rest = b.select(is_left, _less_product(b, rest, panel, upper), rest)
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


def lu(b: Builder, a: Instruction) -> Arrays:
    """Both factors in one matrix, and the row that each was swapped with, as LAPACK has them."""
    _, m, n = a.dims
    width = max(_PANEL_BYTES // a.dtype.itemsize // power_of_two_above(max(m, n)), 2)
    widths = [] if n <= width else [_TILE, width] if n > 2 * _TILE > 2 * width else [width]
    columns = max(round_up(n, max(widths, default=1)), 2)
    # Zeros are never chosen as pivots ahead of the matrix's own rows.
    padded = b.pad(b.pad(a, 1, 0, max(columns - m, 0)), 2, 0, columns - n)
    factors, _, pivots = _lu_by_panels(b, padded, b.full(0, S32), widths)
    return b.slice(b.slice(factors, 1, 0, m), 2, 0, n), b.slice(pivots, 1, 0, min(m, n))
