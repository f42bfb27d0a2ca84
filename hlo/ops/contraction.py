"""Dots and convolutions. Both are a sum of products over index maps.

Both have the attribute `precision`: "default", "high", "highest", or "bf16" if the factors may be
rounded to that. Only a GPU looks at it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require, require_dimensions
from jax_kiln.hlo.ops.conversion import convert_array
from jax_kiln.hlo.ops.pointwise import exactly, narrow
from jax_kiln.hlo.ops.window import Window, window_counts, window_source, window_taps
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value
from jax_kiln.hlo.shape import Dims, Shape, picked, placed


class DotNumbers(NamedTuple):
    lhs_contracting_dimensions: Dims
    rhs_contracting_dimensions: Dims
    lhs_batch_dimensions: Dims = ()
    rhs_batch_dimensions: Dims = ()

    def roles(self, side: int, rank: int) -> tuple[Dims, Dims, Dims]:
        """The batch, free and contracting dimensions of the left (0) or right (1) operand."""
        contracting, batch = self[side], self[side + 2]
        free = tuple(dim for dim in range(rank) if dim not in batch + contracting)
        return batch, free, contracting


class ConvolutionNumbers(NamedTuple):
    input_batch_dimension: int
    input_feature_dimension: int
    input_spatial_dimensions: Dims
    kernel_output_feature_dimension: int
    kernel_input_feature_dimension: int
    kernel_spatial_dimensions: Dims
    output_batch_dimension: int
    output_feature_dimension: int
    output_spatial_dimensions: Dims

    def orders(self) -> list[Dims]:
        """The dimensions of input, kernel and output, each as (batch or out, feature, *spatial)."""
        fields: Any = self
        return [(fields[n], fields[n + 1], *fields[n + 2]) for n in (0, 3, 6)]


class MatrixSizes(NamedTuple):
    """A contraction seen as `batch` products of an m by k and a k by n matrix."""

    batch: int
    m: int
    n: int
    k: int


def _exact(x: Array, dtype: DType) -> Array:
    return exactly(x, dtype) if dtype.part.is_float else convert_array(x, dtype.wide)


class Contraction(Op):
    def sizes(self, instruction: Instruction) -> MatrixSizes:
        raise NotImplementedError

    def flops(self, instruction: Instruction) -> int:
        return 2 * math.prod(self.sizes(instruction))

    def work(self, instruction: Instruction) -> float:
        return self.sizes(instruction).k


@define("dot", Category.REDUCTION, 2)
class Dot(Contraction):
    """Attribute: `numbers`. The result's dimensions are batch, then left, then right."""

    @staticmethod
    def _roles(instruction: Instruction) -> list[tuple[Dims, Dims, Dims]]:
        numbers = instruction["numbers"]
        return [numbers.roles(side, x.shape.rank) for side, x in enumerate(instruction.operands)]

    def _dims(self, instruction: Instruction) -> list[list[Dims]]:
        pairs = zip(instruction.operands, self._roles(instruction), strict=True)
        return [[picked(x.dims, role) for role in roles] for x, roles in pairs]

    def infer(self, instruction: Instruction) -> Shape:
        roles = self._roles(instruction)
        for x, (batch, _, inner) in zip(instruction.operands, roles, strict=True):
            require_dimensions(batch + inner, x.shape.rank)
        (batch, left, inner), (other_batch, right, other_inner) = self._dims(instruction)
        require((batch, inner) == (other_batch, other_inner), "paired dimensions differ in size")
        return Shape(instruction.dtype, batch + left + right)

    def sizes(self, instruction: Instruction) -> MatrixSizes:
        (batch, left, inner), (_, right, _) = self._dims(instruction)
        return MatrixSizes(*map(math.prod, (batch, left, right, inner)))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        batch, m, n, k = self.sizes(instruction)
        lhs, rhs = (
            _exact(x, instruction.dtype).transpose(sum(roles, ())).reshape(batch, rows, k)
            for x, roles, rows in zip(args, self._roles(instruction), (m, n), strict=True)
        )
        products = np.einsum("bmk,bnk->bmn", lhs, rhs).reshape(instruction.dims)
        return narrow(products, instruction.dtype)

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        lhs, rhs = instruction.operands
        left, right = self._roles(instruction)
        batch, split = len(left[0]), len(left[0]) + len(left[1])
        inner = b.axes(picked(lhs.dims, left[2]), beside=index)
        x = b.read(lhs, placed(index[:split] + inner, sum(left, ())))
        y = b.read(rhs, placed(index[:batch] + index[split:] + inner, sum(right, ())))
        return [b.dot(instruction, inner, x, y).to(instruction.dtype)]


@define("convolution", Category.REDUCTION, 2)
class Convolution(Contraction):
    """Attributes: `numbers`, `window`, `feature_groups` and `batch_groups`."""

    @staticmethod
    def _dims(instruction: Instruction) -> list[Dims]:
        pairs = zip(instruction.operands, instruction["numbers"].orders(), strict=False)
        return [picked(x.dims, order) for x, order in pairs]

    def infer(self, instruction: Instruction) -> Shape:
        orders, rank = instruction["numbers"].orders(), instruction.operands[0].shape.rank
        require(instruction.operands[1].shape.rank == rank, "input and kernel differ in rank")
        for order in orders:
            require(sorted(order) == list(range(rank)), "bad dimension numbers")
        (batch, features, *spatial), (outputs, inputs, *taps) = self._dims(instruction)
        feature_groups, batch_groups = instruction["feature_groups"], instruction["batch_groups"]
        require(min(feature_groups, batch_groups) == 1, "it has two kinds of group, or none")
        require(features == inputs * feature_groups, "input and kernel features do not match")
        divisible = outputs % (feature_groups * batch_groups) == batch % batch_groups == 0
        require(divisible, "the groups are uneven")
        window = instruction["window"]
        require(taps == [each.size for each in window], "the window is not the kernel's")
        dims = (batch // batch_groups, outputs, *window_counts(window, spatial))
        return Shape(instruction.dtype, placed(dims, orders[2]))

    def sizes(self, instruction: Instruction) -> MatrixSizes:
        _, (outputs, *inner) = self._dims(instruction)
        groups = instruction["feature_groups"] * instruction["batch_groups"]
        positions = instruction.shape.size // max(outputs, 1)
        return MatrixSizes(groups, positions, outputs // groups, math.prod(inner))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        orders, window = instruction["numbers"].orders(), instruction["window"]
        x, kernel = (_exact(args[n], instruction.dtype).transpose(orders[n]) for n in (0, 1))
        reversed_dims = tuple(2 + dim for dim, each in enumerate(window) if each.window_reversal)
        kernel = np.flip(kernel, reversed_dims)
        groups = instruction["feature_groups"] * instruction["batch_groups"]
        inputs = np.split(x, groups, 1 if instruction["feature_groups"] > 1 else 0)
        parts = []
        for group, weights in zip(inputs, np.split(kernel, groups), strict=True):
            dims = (len(group), len(weights), *window_counts(window, x.shape[2:]))
            total = np.zeros(dims, x.dtype)
            under = window_taps(group, 0, (Window(), Window(), *window))
            for tap, patch in zip(np.ndindex(kernel.shape[2:]), under, strict=True):
                if total.size:
                    total += np.einsum("bi...,oi->bo...", patch, weights[:, :, *tap])
            parts.append(total)
        return narrow(np.concatenate(parts, 1), instruction.dtype).transpose(np.argsort(orders[2]))

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        x, kernel = instruction.operands
        orders, window = instruction["numbers"].orders(), instruction["window"]
        (batch_size, _, *spatial), (outputs, inputs, *sizes) = self._dims(instruction)
        batch, output, *at = picked(index, orders[2])
        inner = b.axes([*sizes, inputs], beside=index)
        taps, feature = inner[:-1], inner[-1]

        feature_groups, batch_groups = instruction["feature_groups"], instruction["batch_groups"]
        group = output // (outputs // (feature_groups * batch_groups))
        source, present = window_source(b, window, spatial, at, taps)
        if batch_groups > 1:
            source = [batch + group * (batch_size // batch_groups), feature, *source]
        else:
            source = [batch, feature + group * inputs, *source]
        patch = present.where(b.read(x, placed(source, orders[0])), 0)

        pairs = zip(window, taps, strict=True)
        flipped = [w.size - 1 - tap if w.window_reversal else tap for w, tap in pairs]
        weight = b.read(kernel, placed((output, feature, *flipped), orders[1]))
        # Summing in the order of the input's memory keeps its innermost loop contiguous.
        by_memory = [*zip(orders[0][2:], taps, strict=True), (orders[0][1], feature)]
        axes = tuple(axis for _, axis in sorted(by_memory, key=lambda pair: pair[0]))
        return [b.dot(instruction, axes, patch, weight).to(instruction.dtype)]
