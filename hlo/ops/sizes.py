"""Ops on the sizes of bounded dynamic dimensions.

A shape holds only the bounds. Which dimensions are dynamic follows from these ops and from the
module's signature, and the first pass turns their sizes into ordinary scalars.
"""

from typing import Any

import numpy as np

from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require, require_dimensions
from jax_kiln.hlo.shape import Shape
from jax_kiln.support.errors import Unimplemented

SIZE_OPS = ("get-dimension-size", "set-dimension-size", "dynamic-reshape")


def _require_bounds(sizes: list[Any], bounds: list[int]) -> None:
    if sizes != bounds:
        raise Unimplemented("The reference evaluator has no arrays that are below their bounds.")


@define("get-dimension-size", Category.EXPANDED, 1)
class GetDimensionSize(Op):
    """Attribute: `dimension`."""

    def infer(self, instruction: Instruction) -> Shape:
        require_dimensions([instruction["dimension"]], instruction.operands[0].shape.rank)
        return Shape(S32)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return np.int32(args[0].shape[instruction["dimension"]])


@define("set-dimension-size", Category.EXPANDED, 2)
class SetDimensionSize(Op):
    """Operands: the array, and the size. Attribute: `dimension`. What lies beyond is padding."""

    def infer(self, instruction: Instruction) -> Shape:
        x, size = instruction.operands
        require_dimensions([instruction["dimension"]], x.shape.rank)
        require(size.shape == Shape(S32), "the size must be an s32 scalar")
        return x.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        _require_bounds(args[1:], [instruction.dims[instruction["dimension"]]])
        return args[0]


@define("dynamic-reshape", Category.EXPANDED)
class DynamicReshape(Op):
    """Operands: the array, and a size for each dimension of the result.

    Like a reshape, it may have the attribute `dynamic`, which lists those that are not constant.
    """

    def infer(self, instruction: Instruction) -> Shape:
        x, *sizes = instruction.operands
        scalars = [Shape(S32)] * instruction.shape.rank
        require([size.shape for size in sizes] == scalars, "it needs an s32 for each dimension")
        require(x.shape.size == instruction.shape.size, "the bound on its elements changes")
        return Shape(x.dtype, instruction.dims)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        _require_bounds(args[1:], list(instruction.dims))
        return args[0].reshape(instruction.dims)
