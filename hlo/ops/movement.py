"""Ops that only choose which element to read, by an index map known at compile time."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require, require_dimensions
from jax_kiln.hlo.ops.conversion import convert_array
from jax_kiln.hlo.scalar import Index, KernelBuilder, ScalarBuilder, Value, Write
from jax_kiln.hlo.shape import Dims, Shape, picked, placed


class Range(NamedTuple):
    start: int
    limit: int
    stride: int = 1


class Padding(NamedTuple):
    edge_padding_low: int = 0
    edge_padding_high: int = 0
    interior_padding: int = 0


def replaced(index: Sequence[Value], dimension: int, position: Value) -> Index:
    return (*index[:dimension], position, *index[dimension + 1 :])


def flatten_index(b: ScalarBuilder, index: Sequence[Value], dims: Sequence[int]) -> Value:
    flat = b.index(0)
    for position, size in zip(index, dims, strict=True):
        flat = flat * size + position
    return flat


def unflatten_index(flat: Value, dims: Sequence[int]) -> Index:
    index = []
    for dim, size in enumerate(dims):
        position = flat // math.prod(dims[dim + 1 :])
        index.append(position % size if dim else position)
    return tuple(index)


@functools.lru_cache(4096)
def _equal_runs(dims: Dims, new_dims: Dims) -> list[tuple[slice, Dims]]:
    """Runs of `dims`, each with the run of `new_dims` that has as many elements."""
    runs, start, rest = [], 0, new_dims
    for end in range(1, len(dims) + 1):
        size = math.prod(dims[start:end])
        for length in range(1, len(rest) + 1):
            if math.prod(rest[:length]) == size:
                runs.append((slice(start, end), rest[:length]))
                start, rest = end, rest[length:]
                break
    return runs


def reshape_index(b: ScalarBuilder, index: Index, dims: Dims, new_dims: Dims) -> Index:
    """The same element under other dimensions. Runs of equal size are converted separately."""
    result: list[Value] = []
    for run, new_run in _equal_runs(dims, new_dims):
        is_same = dims[run] == new_run
        result += (
            index[run]
            if is_same
            else unflatten_index(flatten_index(b, index[run], dims[run]), new_run)
        )
    return (*result, *[b.index(0)] * (len(new_dims) - len(result)))


def undilate(position: Value, dilation: int, size: int) -> tuple[Value, Value]:
    """Maps a position in a dilated dimension back, and says whether an element is there."""
    b = position.builder
    source = position // dilation
    return source, b.within(source, size) & b.within(position % dilation, 1)


def padded_size(size: int, padding: Padding) -> int:
    low, high, interior = padding
    return low + size + max(size - 1, 0) * interior + high


def pad_array(x: Array, fill: Any, padding: Sequence[Padding]) -> Array:
    result = np.full(list(map(padded_size, x.shape, padding)), fill, x.dtype)
    sources, targets = [], []
    for size, total, (low, _, interior) in zip(x.shape, result.shape, padding, strict=True):
        target = low + np.arange(size) * (interior + 1)
        kept = (target >= 0) & (target < total)
        sources.append(np.arange(size)[kept])
        targets.append(target[kept])
    result[np.ix_(*targets)] = x[np.ix_(*sources)]
    return result


@define("constant", Category.MOVEMENT, 0)
class Constant(Op):
    """Attribute: `literal`. Only a scalar is written into kernels; the others are buffers."""

    def infer(self, instruction: Instruction) -> Shape:
        shape: Shape = instruction["literal"].shape
        return shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return instruction["literal"].array

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        literal, dtype = instruction["literal"], instruction.dtype
        if dtype.wide is not dtype:
            storage = dtype.storage
            return [b.constant(literal.bytes.view(storage.numpy).item(), storage).view(dtype)]
        return [b.constant(literal.array.item(), dtype)]


@define("iota", Category.MOVEMENT, 0)
class Iota(Op):
    """Attribute: `dimension`."""

    def infer(self, instruction: Instruction) -> Shape:
        require_dimensions([instruction["dimension"]], instruction.shape.rank)
        return instruction.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        counts = np.indices(instruction.dims, np.int64, sparse=True)[instruction["dimension"]]
        return np.broadcast_to(convert_array(counts, instruction.dtype), instruction.dims)

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        return [index[instruction["dimension"]].to(instruction.dtype)]


@define("allocate", Category.WHOLE, 0)
class Allocate(Op):
    """kiln's own: an array that may hold anything, since it is overwritten before it is read."""

    def infer(self, instruction: Instruction) -> Shape:
        require(instruction.shape.is_array, "it makes one array")
        return instruction.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return np.zeros(instruction.dims, instruction.dtype.numpy)

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        """Nothing."""


@define("broadcast", Category.MOVEMENT, 1)
class Broadcast(Op):
    """Attribute: `dimensions`, the result dimension of each operand dimension."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        require_dimensions(instruction["dimensions"], instruction.shape.rank)
        kept = picked(instruction.dims, instruction["dimensions"])
        require(kept == x.dims, "the operand's dimensions change size")
        return Shape(x.dtype, instruction.dims)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        dimensions = instruction["dimensions"]
        sparse = [n if dim in dimensions else 1 for dim, n in enumerate(instruction.dims)]
        ordered = args[0].transpose(sorted(range(len(dimensions)), key=dimensions.__getitem__))
        return np.broadcast_to(ordered.reshape(sparse), instruction.dims)

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        return [b.read(instruction.operands[0], picked(index, instruction["dimensions"]))]


@define("reshape", Category.MOVEMENT, 1)
class Reshape(Op):
    """Until sizes are made static, the attribute `dynamic` may list dimensions of the result."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        require(x.shape.size == instruction.shape.size, "the number of elements changes")
        return Shape(x.dtype, instruction.dims)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0].reshape(instruction.dims)

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        (x,) = instruction.operands
        return [b.read(x, reshape_index(b, index, instruction.dims, x.dims))]


@define("transpose", Category.MOVEMENT, 1)
class Transpose(Op):
    """Attribute: `dimensions`, the operand dimension of each result dimension."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        order = instruction["dimensions"]
        require(sorted(order) == list(range(x.shape.rank)), f"{order} is not a permutation")
        return Shape(x.dtype, picked(x.dims, order))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0].transpose(instruction["dimensions"])

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        return [b.read(instruction.operands[0], placed(index, instruction["dimensions"]))]


@define("reverse", Category.MOVEMENT, 1)
class Reverse(Op):
    """Attribute: `dimensions`."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        require_dimensions(instruction["dimensions"], x.shape.rank)
        return x.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return np.flip(args[0], instruction["dimensions"])

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        for dim in instruction["dimensions"]:
            index = replaced(index, dim, instruction.dims[dim] - 1 - index[dim])
        return [b.read(instruction.operands[0], index)]


@define("slice", Category.MOVEMENT, 1)
class Slice(Op):
    """Attribute: `ranges`, one for each dimension."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        ranges = instruction["ranges"]
        require(len(ranges) == x.shape.rank, "it needs one range for each dimension")
        for (start, limit, stride), size in zip(ranges, x.dims, strict=True):
            require(0 <= start <= limit <= size and stride > 0, "a range is out of bounds")
        return Shape(x.dtype, tuple(len(range(*each)) for each in ranges))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0][tuple(slice(*each) for each in instruction["ranges"])]

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        source = [i * r.stride + r.start for i, r in zip(index, instruction["ranges"], strict=True)]
        return [b.read(instruction.operands[0], source)]


@define("pad", Category.MOVEMENT, 2)
class Pad(Op):
    """Attribute: `padding`, one for each dimension. Negative edges crop."""

    def infer(self, instruction: Instruction) -> Shape:
        x, fill = instruction.operands
        require(fill.shape == Shape(x.dtype), "the fill must be a scalar of the operand's type")
        require(len(instruction["padding"]) == x.shape.rank, "it needs padding for each dimension")
        gaps = (each.interior_padding for each in instruction["padding"])
        require(min(gaps, default=0) >= 0, "interior padding cannot be negative")
        dims = tuple(map(padded_size, x.dims, instruction["padding"]))
        require(all(size >= 0 for size in dims), "it crops more than there is")
        return Shape(x.dtype, dims)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return pad_array(args[0], args[1], instruction["padding"])

    def work(self, instruction: Instruction) -> float:
        return 2

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        x, fill = instruction.operands
        source, present = [], b.constant(True, dtypes.PRED)
        for i, size, (low, _, interior) in zip(index, x.dims, instruction["padding"], strict=True):
            position, is_there = undilate(i - low, interior + 1, size)
            source.append(position)
            present &= is_there
        return [present.where(b.read(x, source), b.read(fill, ()))]


@define("concatenate", Category.MOVEMENT)
class Concatenate(Op):
    """Attribute: `dimension`.

    Inside a kernel it reads every piece; as a root it fills them in turn.
    """

    @staticmethod
    def _pieces(instruction: Instruction) -> list[tuple[Instruction, int]]:
        sizes = [x.dims[instruction["dimension"]] for x in instruction.operands]
        return list(zip(instruction.operands, itertools.accumulate(sizes, initial=0), strict=False))

    def infer(self, instruction: Instruction) -> Shape:
        require(instruction.operands, "it needs an operand")
        dim, first = instruction["dimension"], instruction.operands[0]
        require_dimensions([dim], first.shape.rank)
        before, after = first.dims[:dim], first.dims[dim + 1 :]
        for x in instruction.operands:
            matches = (x.dtype, x.dims[:dim], x.dims[dim + 1 :]) == (first.dtype, before, after)
            require(matches and x.shape.rank == first.shape.rank, "the pieces do not fit together")
        return Shape(first.dtype, (*before, sum(x.dims[dim] for x in instruction.operands), *after))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return np.concatenate(args, instruction["dimension"])

    def work(self, instruction: Instruction) -> float:
        return 2 * len(instruction.operands)

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        dim, result = instruction["dimension"], None
        for x, start in self._pieces(instruction):
            position = index[dim] - start
            if position.high >= 0 and position.low < x.dims[dim]:
                value = b.read(x, replaced(index, dim, position))
                present = b.within(position, x.dims[dim])
                result = value if result is None else present.where(value, result)
        return [b.constant(0, instruction.dtype) if result is None else result]

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        dim = instruction["dimension"]
        for x, start in self._pieces(instruction):
            grid = b.axes(x.dims)
            b.write(grid, [Write(0, replaced(grid, dim, grid[dim] + start), b.read(x, grid))])
