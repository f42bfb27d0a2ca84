"""JAX's calls of LAPACK that kiln does itself: small ones, Cholesky, LU, solves, on a GPU more."""

import functools
from collections.abc import Callable, Sequence

from jax_kiln.codegen.expansions import blocked_matrices, panel_cholesky, panel_lu, small_matrices
from jax_kiln.codegen.expansions.blocked_matrices import lower_or, transposed
from jax_kiln.codegen.expansions.linear_algebra import (
    as_batch,
    expand_triangular_solve,
    suits_one_kernel,
)
from jax_kiln.codegen.target import Target, TileTarget, VectorTarget
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.indexing import GatherNumbers
from jax_kiln.support.version import has_scipys_lapack

_IN_ONE_CACHE = range(16, panel_cholesky.WIDEST_PANEL + 1)  # Rows of a CPU's Cholesky.
_IN_PANELS = range(1024, 16385)  # Fewer would not pay for the compile, and more have too many.
_LU_IN_PANELS = range(2000, _IN_PANELS.stop)


def _diagonal(b: Builder, a: Instruction) -> Instruction:
    numbers, places = GatherNumbers((0,), (1, 2), (1, 2), 1), b.iota((min(a.dims[1:]), 2), 0)
    return b.make("gather", [a, places], numbers=numbers, sizes=(a.dims[0], 1, 1))


def first_failure(b: Builder, failures: Instruction) -> Instruction:
    """For each matrix, the first column that failed, counting from 1, or else 0."""
    none = b.full(failures.dims[1] + 1, S32)
    numbers = b.select(failures, b.apply("add", b.iota(failures.dims, 1), 1), none)
    minimum = b.binary_function("minimum", S32)
    first = b.make("reduce", [numbers, none], called=[minimum], dimensions=(1,))
    return b.apply("remainder", first, none)


def _suits_cpu(rows: int) -> bool:
    """Whether to generate a Cholesky factorisation. OpenBLAS's threads are sooner than panels."""
    return rows in _IN_ONE_CACHE or (rows in _IN_PANELS and not has_scipys_lapack())


def _suits_panels(rows: int, columns: int) -> bool:
    """Whether to generate most of an LU factorisation."""
    return rows == columns and rows in _LU_IN_PANELS and not has_scipys_lapack()


def _cholesky(
    b: Builder,
    a: Instruction,
    is_upper: bool,
    factorise: Callable[[Builder, Instruction], Instruction],
) -> list[Instruction]:
    a = transposed(b, a) if is_upper else a
    factor = factorise(b, a)
    info = first_failure(b, b.apply("not", b.compare(_diagonal(b, factor), "GT", 0)))
    factor = lower_or(b, factor, a)
    return [transposed(b, factor) if is_upper else factor, info]


def _lu(b: Builder, factors: Instruction, pivots: Instruction) -> list[Instruction]:
    return [
        factors,
        b.apply("add", pivots, 1),
        first_failure(b, b.compare(_diagonal(b, factors), "EQ", 0)),
    ]


def _solved(
    b: Builder, x: Instruction, flags: dict[str, str], target: Target, is_repeated: bool
) -> Instruction | None:
    attrs = {
        "left_side": flags["side"] == "L",
        "lower": flags["uplo"] == "L",
        "unit_diagonal": flags["diag"] == "U",
        "transpose": flags["trans_x"] != "N",
        "conjugate": False,
        "is_repeated": is_repeated,
    }
    solve = Instruction("triangular-solve", x.shape, x.operands, attrs)
    is_generated = isinstance(target, TileTarget) or suits_one_kernel(solve, target)
    return expand_triangular_solve(b, solve, target) if is_generated else None


def _shaped(b: Builder, x: Instruction, results: Sequence[Instruction]) -> Instruction:
    pairs = zip(results, x.shape.leaves(), strict=True)
    return b.nested(x.shape, (b.reshape(y, shape.dims) for y, shape in pairs))


def expand(b: Builder, x: Instruction, target: Target, is_repeated: bool) -> Instruction | None:
    """A solve that `is_repeated` many times is generated at any size."""
    if not (named := small_matrices.routine_of(x)):
        return None
    (routine, flags), a, is_on_gpu = named, x.operands[0], isinstance(target, TileTarget)
    if routine == "potrf" and isinstance(target, VectorTarget) and _suits_cpu(a.dims[-1]):
        chunk = 2 * target.lanes_of(a.dtype)
        factorise = functools.partial(panel_cholesky.cholesky, chunk=chunk)
        return _shaped(b, x, _cholesky(b, as_batch(b, a), flags["uplo"] == "U", factorise))
    if routine == "getrf" and isinstance(target, VectorTarget) and _suits_panels(*a.dims[-2:]):
        chunk = 2 * target.lanes_of(a.dtype)
        return _shaped(b, x, _lu(b, *panel_lu.lu(b, as_batch(b, a), x, chunk)))
    if small := small_matrices.expand(b, x, target):
        return small
    if routine == "trsm":
        return _solved(b, x, flags, target, is_repeated) if len(x.operands) == 2 else None
    if not is_on_gpu:
        return None
    if routine == "potrf":
        return _shaped(
            b, x, _cholesky(b, as_batch(b, a), flags["uplo"] == "U", blocked_matrices.cholesky)
        )
    if routine == "syevd" or max(a.dims[-2:]) > blocked_matrices.TALLEST_PANEL:
        return None
    a = as_batch(b, a)
    if routine == "orgqr":
        factors = b.reshape(x.operands[1], (a.dims[0], x.operands[1].dims[-1]))
        return _shaped(b, x, [blocked_matrices.householder_product(b, a, factors)])
    if routine == "getrf":
        return _shaped(b, x, _lu(b, *blocked_matrices.lu(b, a)))
    return _shaped(b, x, blocked_matrices.qr(b, a))
