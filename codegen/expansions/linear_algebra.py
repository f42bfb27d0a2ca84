"""StableHLO's triangular solves and Cholesky factors: in blocks where that suits, or by rows."""

import functools
import math
from collections.abc import Sequence

from jax_kiln.codegen.expansions import blocked_matrices
from jax_kiln.codegen.expansions.blocked_matrices import transposed
from jax_kiln.codegen.target import Target, TileTarget, VectorTarget
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import F32, F64
from jax_kiln.hlo.ir import Instruction

_SOLVED_IN_BLOCKS = range(8, 16385)  # Rows.
_MOST_IN_ONE_KERNEL = 2048
_FEWEST_COLUMNS = 3  # For lanes across them. Fewer are solved one by one.
_FEWEST_STEPS = 1 << 19  # A smaller solve would not pay for its compile.


def _suits_blocks(a: Instruction, target: Target) -> bool:
    return isinstance(target, TileTarget) and a.dtype in (F32, F64) and a.dims[-1] > 1


def suits_one_kernel(solve: Instruction, target: Target) -> bool:
    """Whether a CPU solves it in blocks. A small one must have the attribute `is_repeated`."""
    a, rhs = solve.operands
    if not isinstance(target, VectorTarget) or {a.dtype, rhs.dtype} not in ({F32}, {F64}):
        return False
    *batch, n = a.dims[:-1]
    rows = rhs.dims[-2 if solve["left_side"] else -1]
    if a.dims[-1] != n or (*batch, n) != (*rhs.dims[:-2], rows) or n not in _SOLVED_IN_BLOCKS:
        return False
    return solve.attrs.get("is_repeated") or n * rhs.shape.size >= _FEWEST_STEPS


def as_batch(b: Builder, x: Instruction) -> Instruction:
    """With exactly one dimension before its matrices."""
    return b.reshape(x, (math.prod(x.dims[:-2]), *x.dims[-2:]))


def _conjugated(b: Builder, x: Instruction) -> Instruction:
    if not x.dtype.is_complex:
        return x
    return b.apply("complex", b.apply("real", x), b.apply("negate", b.apply("imag", x)))


def _line(b: Builder, x: Instruction, dim: int, n: Instruction) -> Instruction:
    """Row (`dim` -2) or column (-1) number `n` of each matrix."""
    dim %= x.shape.rank
    return b.reshape(b.dynamic_slice(x, dim, n, 1), x.dims[:dim] + x.dims[dim + 1 :])


def _by_step(
    b: Builder, dim: int, n: Instruction, done: Instruction, now: Instruction, later: Instruction
) -> Instruction:
    """`done` before line `n` of dimension `dim`, `now` on it, and `later` after it."""
    line = b.iota(done.dims, dim)
    return b.select(b.compare(line, "GT", n), later, b.select(b.compare(line, "EQ", n), now, done))


def _spread(b: Builder, line: Instruction, dims: Sequence[int], along: int) -> Instruction:
    """A batch of vectors that run along dimension `along` of a batch of matrices."""
    rank = len(dims)
    return b.broadcast(line, dims, [*range(rank - 2), along % rank][: line.shape.rank])


def _solve_in_blocks(
    b: Builder, is_unit: bool, width: int, lower: Instruction, rhs: Instruction
) -> Instruction:
    if lower.dims[1] <= _MOST_IN_ONE_KERNEL:
        return blocked_matrices.solve_in_chunks(b, lower, rhs, is_unit, width)
    solve_half = functools.partial(_solve_in_blocks, b, is_unit, width)
    return blocked_matrices.solve_by_halves(b, lower, rhs, solve_half)


def expand_triangular_solve(b: Builder, x: Instruction, target: Target) -> Instruction:
    """Everything is first turned into a lower triangle on the left."""
    a, rhs = x.operands
    in_chunks = suits_one_kernel(x, target)
    a = b.barrier(a) if in_chunks else _conjugated(b, a) if x["conjugate"] else a
    is_flipped = x["transpose"] == x["left_side"]
    a = transposed(b, a) if is_flipped else a
    rhs = rhs if x["left_side"] else transposed(b, rhs)
    rows, is_upper = a.shape.rank - 2, x["lower"] == is_flipped
    if is_upper:
        a, rhs = b.reverse(a, rows, rows + 1), b.reverse(rhs, rows)

    def eliminate(
        b: Builder, n: Instruction, a: Instruction, rest: Instruction
    ) -> list[Instruction]:
        column, solved = _line(b, a, -1, n), _spread(b, _line(b, rest, -2, n), rest.dims, -1)
        if not x["unit_diagonal"]:
            solved = b.apply("divide", solved, _spread(b, _line(b, column, -1, n), rest.dims, -1))
        share = b.apply("multiply", _spread(b, column, rest.dims, -2), solved)
        return [a, _by_step(b, rows, n, rest, solved, b.apply("subtract", rest, share))]

    if in_chunks and isinstance(target, VectorTarget):
        lanes, columns = target.lanes_of(a.dtype), rhs.dims[-1]
        width = 1 if columns < _FEWEST_COLUMNS else lanes if columns <= lanes else 2 * lanes
        result = _solve_in_blocks(b, x["unit_diagonal"], width, as_batch(b, a), as_batch(b, rhs))
    elif _suits_blocks(a, target):
        result = blocked_matrices.solve(b, as_batch(b, a), as_batch(b, rhs), x["unit_diagonal"])
    else:
        _, result = b.repeat(a.dims[-1], [a, rhs], eliminate)
    result = b.reshape(result, rhs.dims)
    result = b.reverse(result, rows) if is_upper else result
    return result if x["left_side"] else transposed(b, result)


def expand_cholesky(b: Builder, x: Instruction, target: Target) -> Instruction:
    """Right-looking. A matrix that is not positive definite gives NaN."""
    a = x.operands[0] if x["lower"] else transposed(b, x.operands[0])
    rows = a.shape.rank - 2

    def eliminate(b: Builder, n: Instruction, a: Instruction) -> list[Instruction]:
        column = _line(b, a, -1, n)
        pivot = b.convert(b.apply("sqrt", b.apply("real", _line(b, column, -1, n))), a.dtype)
        column = b.apply("divide", column, b.broadcast(pivot, column.dims, range(rows)))
        down = _spread(b, column, a.dims, -2)
        across = _spread(b, _conjugated(b, column), a.dims, -1)
        reduced = b.apply("subtract", a, b.apply("multiply", down, across))
        return [_by_step(b, rows + 1, n, a, down, reduced)]

    if _suits_blocks(a, target):
        factor = b.reshape(blocked_matrices.cholesky(b, as_batch(b, a)), a.dims)
    else:
        (factor,) = b.repeat(a.dims[-1], [a], eliminate)
        is_lower = b.compare(b.iota(a.dims, rows), "GE", b.iota(a.dims, rows + 1))
        factor = b.select(is_lower, factor, 0)
    return factor if x["lower"] else transposed(b, factor)
