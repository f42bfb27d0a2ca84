"""Kernels that users write: a grid of programs, which load from and store to refs.

A ref is an array that a `grid` hands to its body. Unlike any other array it changes in place, so
stores have side effects, and so have the loads from a ref that is stored to.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jax_kiln.hlo.dtypes import PRED, S32, TOKEN
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require, require_callees
from jax_kiln.hlo.ops.reduction import reducer_of
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value, Write
from jax_kiln.hlo.shape import Dims, Shape, tuple_shape


class GridParameters(NamedTuple):
    """The parameters of a grid's body, in their order."""

    ids: list[Instruction]
    outputs: list[Instruction]
    inputs: list[Instruction]
    scratch: list[Instruction]


def parameters_of(grid: Instruction) -> GridParameters:
    counts = len(grid["sizes"]), grid["outputs"], len(grid.operands) - grid["updated"]
    ends = [0, *itertools.accumulate(counts), None]
    return GridParameters(*(grid.called[0].parameters[x:y] for x, y in itertools.pairwise(ends)))


def grid_in(x: Instruction) -> Instruction | None:
    """The grid that `x` runs, if it is a fusion made of one."""
    members = x.called[0].instructions if x.opcode == "fusion" else ()
    return next((each for each in members if each.opcode == "grid"), None)


@define("grid", Category.HOST)
class Grid(Op):
    """Runs its body at each point of `sizes`, as if in row-major order, and returns the outputs.

    The first operands are what the `updated` first of the `outputs` start as, and the others are
    inputs. Other outputs start with any contents, and scratch starts as zeros. Along the
    `independent` dimensions, no program needs what another has left in scratch. `name` is the
    user's.
    """

    def infer(self, instruction: Instruction) -> Shape:
        ids, outputs, inputs, _ = parameters_of(instruction)
        sizes, updated = instruction["sizes"], instruction["updated"]
        require(all(n > 0 for n in sizes), "the grid is empty")
        require([x.shape for x in ids] == [Shape(S32)] * len(sizes), "program ids must be s32")
        require(updated <= len(outputs) == instruction["outputs"], "the body lacks an output")
        wanted, given = (
            [x.shape.without_layout() for x in side]
            for side in (outputs[:updated] + inputs, instruction.operands)
        )
        require(wanted == given, "the operands do not match the body's refs")
        return tuple_shape(x.shape for x in outputs)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        _, outputs, _, scratch = parameters_of(instruction)
        updated = instruction["updated"]
        results, spare = (
            [np.zeros(x.dims, x.dtype.numpy) for x in refs] for refs in (outputs, scratch)
        )
        results[:updated] = map(np.array, args[:updated])
        for point in np.ndindex(instruction["sizes"]):
            refs = [*results, *args[updated:], *spare]
            evaluate(instruction.called[0], [*map(np.int32, point), *refs])
        return tuple(results)


class BlockPosition(NamedTuple):
    """Along one dimension of a ref: where its block begins, and a position in that block."""

    origin: Value
    offset: Value
    window: int


def _saturated(b: KernelBuilder, integer: Value, reach: int, size: int) -> Value:
    """As an index. One from which `reach` steps would all miss 0 to `size` stays such a one."""
    return b.clamped_index(integer + reach, 0, size + reach) - reach


class RefAccess(Op):
    """Some elements of a ref's block. Those outside the block or the array are left out.

    The first operand is the ref. The last are the block's origin, and then a start in the block,
    for each of the ref's dimensions. A start is a scalar, or has the shape of the elements.
    Attributes, for each of the ref's dimensions: `window`, the block's size; `dimensions`, the
    elements' dimension that walks along it, or -1; and `strides`, how far each such step goes.
    """

    def dims(self, instruction: Instruction) -> Dims:
        """Of the elements."""
        raise NotImplementedError

    def _rows(self, instruction: Instruction, operands: list[Any]) -> list[tuple[Any, ...]]:
        """(origin, start, size, window, dimension, stride) for each of the ref's dimensions."""
        sizes = instruction.operands[0].dims
        indices = operands[len(operands) - 2 * len(sizes) :]
        attrs = (instruction[name] for name in ("window", "dimensions", "strides"))
        return list(zip(indices[: len(sizes)], indices[len(sizes) :], sizes, *attrs, strict=True))

    def check(self, instruction: Instruction, leading: int) -> None:
        ref, dims = instruction.operands[0], self.dims(instruction)
        require(len(instruction.operands) == leading + 2 * ref.shape.rank, "wrong operand count")
        for origin, start, _, window, dim, stride in self._rows(instruction, instruction.operands):
            require(origin.shape == Shape(S32) and start.dtype is S32, "indices must be s32")
            require(start.dims in ((), dims), "a start has the wrong shape")
            require(-1 <= dim < len(dims) and window > 0 and stride > 0, "a step is out of range")

    def places(
        self, b: KernelBuilder, instruction: Instruction, index: Index
    ) -> list[BlockPosition]:
        places, dims = [], self.dims(instruction)
        for origin, start, size, window, dim, stride in self._rows(
            instruction, instruction.operands
        ):
            step, reach = (index[dim] * stride, dims[dim] * stride) if dim >= 0 else (0, 1)
            first = _saturated(b, b.read(start, index if start.dims else ()), reach, window)
            corner = _saturated(b, b.read(origin, ()), window, size)
            places.append(BlockPosition(corner, first + step, window))
        return places

    def locate(
        self, b: KernelBuilder, instruction: Instruction, index: Index
    ) -> tuple[Index, Value]:
        """An element's position in the array, and whether it is in the block."""
        places, is_inside = self.places(b, instruction, index), b.constant(True, PRED)
        for each in places:
            is_inside &= b.within(each.offset, each.window)
        return tuple(each.origin + each.offset for each in places), is_inside

    def find(self, instruction: Instruction, args: list[Any]) -> tuple[list[Any], Any]:
        """For the evaluator: all the elements' positions, and which of them are not left out."""
        dims = self.dims(instruction)
        index, positions, is_inside = np.indices(dims, sparse=True), [], np.ones(dims, bool)
        for origin, start, size, window, dim, stride in self._rows(instruction, args):
            offset = start.astype(np.int64) + (index[dim] * stride if dim >= 0 else 0)
            position = np.broadcast_to(offset + int(origin), dims)
            is_inside &= (offset >= 0) & (offset < window) & (position >= 0) & (position < size)
            positions.append(position)
        return positions, is_inside


@define("load", Category.MOVEMENT)
class Load(RefAccess):
    """An element that is left out reads as 0. It also has the attribute `sizes`, the result's."""

    def dims(self, instruction: Instruction) -> Dims:
        return tuple(instruction["sizes"])

    def infer(self, instruction: Instruction) -> Shape:
        self.check(instruction, 1)
        return Shape(instruction.operands[0].dtype, self.dims(instruction))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        positions, is_inside = self.find(instruction, args)
        result = np.zeros(instruction.dims, args[0].dtype)
        result[is_inside] = args[0][tuple(each[is_inside] for each in positions)]
        return result

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        position, is_inside = self.locate(b, instruction, index)
        ref = instruction.operands[0]
        for at, size in zip(position, ref.dims, strict=True):
            if size == 1:  # `read` guards the other dimensions itself.
                is_inside &= b.within(at, 1)
        return [is_inside.where(b.read(ref, position), 0)]


@define("store", Category.WHOLE)
class Store(RefAccess):
    """After the ref come the elements and a mask.

    It may call a function of the old element and the new. Then repeated positions all count.
    """

    def dims(self, instruction: Instruction) -> Dims:
        return instruction.operands[1].dims

    def infer(self, instruction: Instruction) -> Shape:
        self.check(instruction, 3)
        ref, value, mask = instruction.operands[:3]
        require(value.dtype is ref.dtype, "the ref has another type")
        require(mask.shape.without_layout() == Shape(PRED, value.dims), "the mask does not fit")
        require_callees(instruction, *[reducer_of([ref])] * bool(instruction.called))
        return Shape(TOKEN)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        ref, value, mask = args[:3]
        positions, is_inside = self.find(instruction, args)
        is_stored = is_inside & mask
        # A ref without dimensions needs one, to be indexed by nothing at all.
        at = np.zeros(is_stored.sum(), int), *(each[is_stored] for each in positions)
        cells, values = ref[np.newaxis], value[is_stored]
        if instruction.called:
            for *cell, new in zip(*at, values, strict=True):
                cells[*cell] = evaluate(instruction.called[0], [cells[*cell], new])
        else:
            cells[at] = values
        return np.zeros((), TOKEN.numpy)

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        """Its kernel's one result is the ref."""
        ref, elements, mask = instruction.operands[:3]
        grid = b.axes(elements.dims)
        position, is_inside = self.locate(b, instruction, grid)
        for at, size in zip(position, ref.dims, strict=True):
            is_inside &= b.within(at, size)
        value, serial = b.read(elements, grid), list[Value]()
        b.read(ref, position)  # A fusion has only the operands that it reads.
        if instruction.called:
            serial = [x for n, x in enumerate(grid) if n not in instruction["dimensions"]]
            (value,) = b.call(instruction.called[0], [b.current(0, position, grid), value])
        b.write(grid, [Write(0, position, value, is_inside & b.read(mask, grid))], tuple(serial))
