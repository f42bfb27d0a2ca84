"""StableHLO's own factorisations. JAX's `linalg` reaches LAPACK through custom calls instead."""

from typing import Any

import numpy as np

from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import Evaluate, Family, Op, define, require
from jax_kiln.hlo.ops.pointwise import exactly, narrow
from jax_kiln.hlo.shape import Shape


def _check_square(x: Instruction) -> None:
    require(x.shape.rank >= 2 and x.dims[-1] == x.dims[-2], "the matrix is not square")
    require(x.dtype.part.is_float, f"it is not defined on {x.dtype}")


@define("triangular-solve", Family.EXPANDED, 2)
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


@define("cholesky", Family.EXPANDED, 1)
class Cholesky(Op):
    """Attribute: `lower`. The other triangle is ignored in the operand, and zero in the result."""

    def infer(self, instruction: Instruction) -> Shape:
        _check_square(instruction.operands[0])
        return instruction.operands[0].shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        a = exactly(args[0], instruction.dtype)
        factor = np.linalg.cholesky(a, upper=not instruction["lower"])
        return narrow(factor, instruction.dtype)
