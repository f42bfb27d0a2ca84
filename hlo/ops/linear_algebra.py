"""StableHLO's own factorisations, and the ops that JAX's calls of LAPACK become."""

import itertools
from typing import Any

import numpy as np

from jax_kiln.hlo.dtypes import F32, F64, S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require, require_callees
from jax_kiln.hlo.ops.pointwise import exactly, narrow
from jax_kiln.hlo.ops.reduction import one_or_many
from jax_kiln.hlo.scalar import Index, KernelBuilder, Write
from jax_kiln.hlo.shape import Shape, tuple_shape


def _check_square(x: Instruction) -> None:
    require(x.shape.rank >= 2 and x.dims[-1] == x.dims[-2], "the matrix is not square")
    require(x.dtype.part.is_float, f"it is not defined on {x.dtype}")


@define("triangular-solve", Category.EXPANDED, 2)
class TriangularSolve(Op):
    """Attributes: `left_side`, `lower`, `unit_diagonal`, `transpose` and `conjugate`."""

    def infer(self, instruction: Instruction) -> Shape:
        a, rhs = instruction.operands
        _check_square(a)
        require(a.dtype is rhs.dtype and a.shape.rank == rhs.shape.rank, "the operands differ")
        inner = rhs.dims[-2 if instruction["left_side"] else -1]
        require(a.dims[:-1] == (*rhs.dims[:-2], inner), "the operands do not fit together")
        return rhs.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        a, rhs = (exactly(x, instruction.dtype) for x in args)
        a = np.tril(a) if instruction["lower"] else np.triu(a)
        if instruction["unit_diagonal"]:
            a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
        a = a.mT if instruction["transpose"] else a
        a = a.conj() if instruction["conjugate"] else a
        if instruction["left_side"]:
            return narrow(np.linalg.solve(a, rhs), instruction.dtype)
        return narrow(np.linalg.solve(a.mT, rhs.mT).mT, instruction.dtype)


@define("cholesky", Category.EXPANDED, 1)
class Cholesky(Op):
    """Attribute: `lower`. The other triangle is ignored in the operand, and zero in the result."""

    def infer(self, instruction: Instruction) -> Shape:
        _check_square(instruction.operands[0])
        return instruction.operands[0].shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        a = exactly(args[0], instruction.dtype)
        factor = np.linalg.cholesky(a, upper=not instruction["lower"])
        return narrow(factor, instruction.dtype)


@define("map-columns", Category.WHOLE)
class MapColumns(Op):
    """kiln's own: a function of scalars, applied along the first dimension of its operands.

    It takes each operand's column in turn, and returns each result's.
    """

    def infer(self, instruction: Instruction) -> Shape:
        given, wanted = [x.shape for x in instruction.operands], instruction.shape.leaves()
        require(given and all(x.dims for x in given + wanted), "it has no columns")
        require(len({x.dims[1:] for x in given}) == 1, "the operands' batches differ")
        args, results = ([x.dtype for x in y for _ in range(x.dims[0])] for y in (given, wanted))
        require_callees(instruction, (args, results))
        return tuple_shape(Shape(x.dtype, x.dims[:1] + given[0].dims[1:]) for x in wanted)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        rows = evaluate(instruction.called[0], [row for x in args for row in x])
        whole = (np.broadcast_to(row, args[0].shape[1:]) for row in rows)
        lengths = (x.dims[0] for x in instruction.shape.leaves())
        return tuple(np.stack(list(itertools.islice(whole, n))) for n in lengths)

    def flops(self, instruction: Instruction) -> int:
        function, first = instruction.called[0], instruction.operands[0].shape
        steps = len(function.instructions) - len(function.parameters)
        return steps * first.size // first.dims[0]

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        grid = b.axes(instruction.operands[0].dims[1:])
        args = [
            b.read(x, (b.index(n), *grid)) for x in instruction.operands for n in range(x.dims[0])
        ]
        values = iter(b.call(instruction.called[0], args))
        writes = [
            Write(leaf, (b.index(n), *grid), next(values))
            for leaf, shape in enumerate(instruction.shape.leaves())
            for n in range(shape.dims[0])
        ]
        b.write(grid, writes)


def _cholesky(a: Array) -> list[Array]:
    for s in range(len(a)):
        a[s:, s] /= np.sqrt(a[s, s])
        a[s + 1 :, s + 1 :] -= np.outer(a[s + 1 :, s], a[s + 1 :, s])
    return [np.tril(a)]


def _solve(x: Array, lower: Array, is_unit: bool) -> list[Array]:
    columns = np.atleast_3d(x)
    for s in range(len(lower)):
        columns[:, s] /= 1 if is_unit else lower[s, s]
        columns[:, s + 1 :] -= lower[s + 1 :, s, None] * columns[:, s, None]
    return [x]


def _lu(a: Array, first_row: int) -> list[Array]:
    order, pivots = np.arange(len(a)), np.zeros(a.shape[1], int)
    for s, row in enumerate(range(first_row, first_row + a.shape[1])):
        sizes = np.abs(a[row:, s])
        pivots[s] = pivot = row + (0 if np.isnan(sizes[0]) else int(np.nanargmax(sizes)))
        for each in (a, order):
            each[[row, pivot]] = each[[pivot, row]]
        a[row + 1 :, s] /= a[row, s] or 1
        a[row + 1 :, s + 1 :] -= np.outer(a[row + 1 :, s], a[row, s + 1 :])
    return [a, order, pivots]


def _qr(a: Array, first_row: int) -> list[Array]:
    for s, row in enumerate(range(first_row, first_row + a.shape[1])):
        if (v := a[row:, s].copy())[1:].any():
            beta = -np.copysign(np.linalg.norm(v), v[0])
            v = np.append(1, v[1:] / (v[0] - beta))
            a[row:, s:] -= np.outer(v, v @ a[row:, s:]) * 2 / (v @ v)
            a[row:, s] = beta, *v[1:]
    return [a]


_SOLVES = "solve", "solve-unit", "substitute", "substitute-unit"


@define("eliminate", Category.WHOLE)
class Eliminate(Op):
    """kiln's own: elimination by columns, on a batch of matrices that each fit in a GPU's tile.
    A CPU does only "cholesky" and the solves, of matrices or chunks that fit in its cache.
    Only a CPU does "substitute".

    The attribute `method` is one of these:

    - "cholesky": the lower factor of symmetric matrices, [batch, n, n], from their lower triangles.
    - "solve" and "solve-unit": forward substitution of [batch, chunks, n, columns], by the lower
      triangles of the second operand, [batch, n, n]. "solve-unit" takes their diagonals to be 1.
    - "substitute" and "substitute-unit": the same, of single vectors, [batch, count, n].
    - "lu": the factors of panels, [batch, m, n], whose diagonal starts at the row that the second
      operand says. Further results are where each row came from, and each column's pivot row.
    - "qr": for such panels, R and Householder's vectors, as LAPACK stores them.
    """

    def infer(self, instruction: Instruction) -> Shape:
        (x, *others), method = instruction.operands, instruction["method"]
        require(method in ("cholesky", "lu", "qr", *_SOLVES), "there is no such method")
        require(x.dtype in (F32, F64), f"it is not defined on {x.dtype}")
        require(x.shape.rank == 3 + ("solve" in method), "wrong rank")
        batch, *_, m, n = (*x.dims, x.dims[-1]) if "substitute" in method else x.dims
        require(min(m, n) > 1, "wrong shape")
        wanted = {"cholesky": [], "lu": [Shape(S32)], "qr": [Shape(S32)]}.get(
            method, [Shape(x.dtype, (batch, m, m))]
        )
        require([y.shape.without_layout() for y in others] == wanted, "wrong second operand")
        if method == "cholesky":
            _check_square(x)
        if method != "lu":
            return x.shape
        return tuple_shape([x.shape, Shape(S32, (batch, m)), Shape(S32, (batch, n))])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        method, batch = instruction["method"], args[0].astype(np.float64)
        if method == "cholesky":
            results = list(map(_cholesky, batch))
        elif method in ("lu", "qr"):
            results = [(_lu if method == "lu" else _qr)(a, int(args[1])) for a in batch]
        else:
            results = [_solve(*x, "unit" in method) for x in zip(batch, args[1], strict=True)]
        pairs = zip(zip(*results, strict=True), instruction.shape.leaves(), strict=True)
        return one_or_many([np.array(each, shape.dtype.numpy) for each, shape in pairs])

    def flops(self, instruction: Instruction) -> int:
        """Each step updates the whole tile."""
        x = instruction.operands[0]
        return 2 * x.shape.size * x.dims[-2 if "solve" in instruction["method"] else -1]

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        (x, *others), method = instruction.operands, instruction["method"]
        batch, *_, i, j = grid = b.axes(x.dims)
        axes: Index = (j,) if "substitute" in method else (i, j)
        if method in _SOLVES:
            axes += b.axes([axes[0].extent], beside=grid)
        given = [b.read(y, (batch, axes[0], axes[-1]) if y.dims else ()) for y in others]
        results = b.eliminate(method, axes, [b.read(x, grid), *given])
        places = [grid, (batch, i), (batch, j)][: len(instruction.shape.leaves())]
        b.write(grid, [Write(leaf, at, results[leaf]) for leaf, at in enumerate(places)])
