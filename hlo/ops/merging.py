"""The rounds of a merge sort on a CPU's threads. Each is stable, and moves whole records.

Operands are keys and then their places, and `dimension` is their last. With no comparator, the one
key is unsigned.
"""

from typing import Any

import numpy as np

from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import OPS, Category, Evaluate, Op, define, require
from jax_kiln.hlo.ops.movement import replaced
from jax_kiln.hlo.scalar import KernelBuilder, Write
from jax_kiln.hlo.shape import Shape, tuple_shape


class _Round(Op):
    """Its results are its operands in their new order, without the first `dropped`."""

    def infer(self, instruction: Instruction) -> Shape:
        *keys, places = instruction.operands
        order = OPS["argsort"].infer(instruction.clone(keys))
        require(order.dims == places.dims, "operands differ in shape")
        require(instruction["dimension"] == order.rank - 1, "it sorts only the last dimension")
        require(0 <= instruction["dropped"] <= len(keys), "only keys can be dropped")
        return tuple_shape(x.shape for x in instruction.operands[instruction["dropped"] :])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        length = args[0].shape[-1]
        span, orders = 2 * instruction.attrs.get("run", length), []
        for start in range(0, length, span):
            keys = [x[..., start : start + span] for x in args[:-1]]
            orders.append(start + OPS["argsort"].reference(instruction, keys, evaluate))
        order = np.concatenate(orders, -1)
        return tuple(np.take_along_axis(x, order, -1) for x in args[instruction["dropped"] :])

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        *row, axis = grid = b.axes(instruction.operands[0].dims)
        keys = [b.read(x, grid) for x in instruction.operands[:-1]]
        less = instruction.called[0] if instruction.called else None
        order = b.argsort(less, axis, keys, instruction.attrs.get("run", 0))
        source = *row, b.to_index(order, 0, axis.high)
        moved = enumerate(instruction.operands[instruction["dropped"] :])
        b.write(grid, [Write(leaf, grid, b.read(x, source)) for leaf, x in moved])


@define("sort-rows", Category.WHOLE)
class SortRows(_Round):
    """kiln's own: sorts each row."""


@define("sort-keys", Category.WHOLE, 1)
class SortKeys(Op):
    """kiln's own: sorts unsigned integers along `dimension`, which may be any."""

    def infer(self, instruction: Instruction) -> Shape:
        return Shape(instruction.operands[0].dtype, OPS["argsort"].infer(instruction).dims)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return np.sort(args[0], instruction["dimension"])

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        (keys,), dim = instruction.operands, instruction["dimension"]
        grid = b.axes(keys.dims)
        order = b.argsort(None, grid[dim], [b.read(keys, grid)])
        source = replaced(grid, dim, b.to_index(order, 0, grid[dim].high))
        b.write(grid, [Write(0, grid, b.read(keys, source))])


@define("merge-pairs", Category.WHOLE)
class MergePairs(_Round):
    """kiln's own: merges each two sorted runs of `run` elements. A row's last may be shorter."""

    def infer(self, instruction: Instruction) -> Shape:
        require(instruction["run"] > 0, "it has nothing to merge")
        return super().infer(instruction)
