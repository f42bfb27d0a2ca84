"""Ops whose indices come from data. Reads clamp their indices; a stray scatter is dropped."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import (
    Category,
    Evaluate,
    Op,
    define,
    require,
    require_callees,
    require_dimensions,
)
from jax_kiln.hlo.ops.reduction import fold_arrays, reducer_of
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value, Write
from jax_kiln.hlo.shape import Dims, Shape, one_or_tuple, tuple_shape

Position = TypeVar("Position")


class GatherNumbers(NamedTuple):
    """Scatter's dimension numbers mean the same, in the same order, so it uses these too."""

    offset_dims: Dims
    collapsed_slice_dims: Dims
    start_index_map: Dims
    index_vector_dim: int
    operand_batching_dims: Dims = ()
    start_indices_batching_dims: Dims = ()

    def window_dims(self, operand_rank: int) -> list[int]:
        """The operand dimension that each of `offset_dims` walks along."""
        dropped = self.collapsed_slice_dims + self.operand_batching_dims
        return [dim for dim in range(operand_rank) if dim not in dropped]

    def batch_part(self, index: Sequence[Position]) -> list[Position]:
        return [position for dim, position in enumerate(index) if dim not in self.offset_dims]

    def start_at(self, batch: list[Position], component: Position, rank: int) -> list[Position]:
        """Where one component of a start index is, in an index array of `rank` dimensions."""
        dim = self.index_vector_dim
        return [*batch[:dim], component, *batch[dim:]][:rank]

    def unshifted(self, index: Sequence[Position], zero: Position, rank: int) -> list[Position]:
        """The operand position that `index` stands for when every start index is 0."""
        result = [zero] * rank
        for dim, offset_dim in zip(self.window_dims(rank), self.offset_dims, strict=True):
            result[dim] = index[offset_dim]
        batch = self.batch_part(index)
        paired = zip(self.operand_batching_dims, self.start_indices_batching_dims, strict=True)
        for dim, at in paired:
            result[dim] = batch[at - (at > self.index_vector_dim)]
        return result

    def batch_dims(self, indices: Shape) -> Dims:
        return tuple(n for dim, n in enumerate(indices.dims) if dim != self.index_vector_dim)

    def check(self, operand: Shape, indices: Shape) -> None:
        require(indices.dtype.is_integer, "indices must be integers")
        require(0 <= self.index_vector_dim <= indices.rank, "index_vector_dim is out of range")
        require_dimensions(self.collapsed_slice_dims + self.operand_batching_dims, operand.rank)
        require_dimensions(self.start_index_map + self.operand_batching_dims, operand.rank)
        require_dimensions(self.start_indices_batching_dims, indices.rank)
        require_dimensions(self.offset_dims, len(self.offset_dims) + len(self.batch_dims(indices)))
        length = (*indices.dims, 1)[self.index_vector_dim]
        require(length == len(self.start_index_map), "the index vector has the wrong length")
        require(len(self.offset_dims) == len(self.window_dims(operand.rank)), "wrong window rank")
        paired = [indices.dims[dim] for dim in self.start_indices_batching_dims]
        require(paired == [operand.dims[d] for d in self.operand_batching_dims], "batches differ")


def _read_starts(
    b: KernelBuilder, numbers: GatherNumbers, indices: Instruction, index: Index
) -> dict[int, Value]:
    batch = numbers.batch_part(index)
    return {
        dim: b.read(indices, numbers.start_at(batch, b.index(n), indices.shape.rank)).widened()
        for n, dim in enumerate(numbers.start_index_map)
    }


def _starts_of(numbers: GatherNumbers, indices: Any, index: Sequence[Any]) -> dict[int, Any]:
    batch = numbers.batch_part(index)
    exact = indices.astype(np.uint64 if indices.dtype == np.uint64 else np.int64)
    capped = np.minimum(exact, np.iinfo(np.int64).max).astype(np.int64)
    return {
        dim: capped[tuple(numbers.start_at(batch, n, indices.ndim))]
        for n, dim in enumerate(numbers.start_index_map)
    }


def _check_starts(operand: Instruction, starts: Sequence[Instruction], sizes: Dims) -> None:
    require(len(starts) == len(sizes) == operand.shape.rank, "it needs a start for each dimension")
    for start in starts:
        require(start.dtype.is_integer and not start.dims, "starts must be scalar integers")
    require(all(0 <= n <= m for n, m in zip(sizes, operand.dims, strict=True)), "it is too large")


def _shifted(
    b: KernelBuilder, x: Instruction, starts: Sequence[Instruction], sizes: Dims, index: Index
) -> Index:
    return tuple(
        b.clamped_index(b.read(start, ()).widened(), 0, limit - size) + position
        for start, size, limit, position in zip(starts, sizes, x.dims, index, strict=True)
    )


def _box(x: Any, starts: Sequence[Any], sizes: Dims) -> tuple[slice, ...]:
    corner = [min(max(int(s), 0), m - n) for s, n, m in zip(starts, sizes, x.shape, strict=True)]
    return tuple(slice(start, start + n) for start, n in zip(corner, sizes, strict=True))


@define("dynamic-slice", Category.MOVEMENT)
class DynamicSlice(Op):
    """Operands: the array and its starts. Attribute: `sizes`."""

    def infer(self, instruction: Instruction) -> Shape:
        x, *starts = instruction.operands
        _check_starts(x, starts, instruction["sizes"])
        return Shape(x.dtype, instruction["sizes"])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0][_box(args[0], args[1:], instruction.dims)]

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        x, *starts = instruction.operands
        return [b.read(x, _shifted(b, x, starts, instruction.dims, index))]


@define("dynamic-update-slice", Category.WHOLE)
class DynamicUpdateSlice(Op):
    """Operands: the array, the update and its starts."""

    def infer(self, instruction: Instruction) -> Shape:
        x, update, *starts = instruction.operands
        require(update.dtype is x.dtype, "the update has another type")
        _check_starts(x, starts, update.dims)
        return x.shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        result = np.array(args[0])
        result[_box(result, args[2:], args[1].shape)] = args[1]
        return result

    def updated_operands(self, instruction: Instruction) -> int:
        return 1

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        x, update, *starts = instruction.operands
        grid = b.axes(update.dims)
        b.write(grid, [Write(0, _shifted(b, x, starts, update.dims, grid), b.read(update, grid))])


@define("gather", Category.MOVEMENT, 2)
class Gather(Op):
    """Attributes: `numbers` and the slice's `sizes`."""

    def infer(self, instruction: Instruction) -> Shape:
        x, indices = instruction.operands
        numbers, sizes = instruction["numbers"], instruction["sizes"]
        numbers.check(x.shape, indices.shape)
        require(len(sizes) == x.shape.rank, "it needs a slice size for each dimension")
        require(all(0 <= n <= m for n, m in zip(sizes, x.dims, strict=True)), "it is too large")
        dims = list(numbers.batch_dims(indices.shape))
        window_dims = numbers.window_dims(len(sizes))
        for offset_dim, dim in zip(numbers.offset_dims, window_dims, strict=True):
            dims.insert(offset_dim, sizes[dim])
        return Shape(x.dtype, tuple(dims))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        x, indices = args
        if x.size == 0:
            return np.zeros(instruction.dims, x.dtype)
        numbers, index = instruction["numbers"], np.indices(instruction.dims, sparse=True)
        source = numbers.unshifted(index, 0, x.ndim)
        for dim, start in _starts_of(numbers, indices, index).items():
            last = x.shape[dim] - max(instruction["sizes"][dim], 1)
            source[dim] = source[dim] + np.clip(start, 0, last)
        return np.broadcast_to(x[tuple(source)], instruction.dims)

    def work(self, instruction: Instruction) -> float:
        is_by_rows = instruction["sizes"][-1:] > (3,)
        return 2 if is_by_rows else 16

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        x, indices = instruction.operands
        numbers = instruction["numbers"]
        source = numbers.unshifted(index, b.index(0), x.shape.rank)
        for dim, start in _read_starts(b, numbers, indices, index).items():
            last = x.dims[dim] - max(instruction["sizes"][dim], 1)
            source[dim] += b.clamped_index(start, 0, last)
        return [b.read(x, source)]


def scatter_operands(
    instruction: Instruction,
) -> tuple[list[Instruction], Instruction, list[Instruction]]:
    """A scatter's inputs, indices and updates."""
    count, operands = len(instruction.operands) // 2, instruction.operands
    return operands[:count], operands[count], operands[count + 1 :]


def scatter_window(instruction: Instruction) -> Dims:
    """The size of one update along each dimension of the inputs."""
    inputs, _, updates = scatter_operands(instruction)
    numbers, sizes = instruction["numbers"], [1] * inputs[0].shape.rank
    for dim, offset_dim in zip(numbers.window_dims(len(sizes)), numbers.offset_dims, strict=True):
        sizes[dim] = updates[0].dims[offset_dim]
    return tuple(sizes)


def colliding_dims(instruction: Instruction) -> list[int]:
    """The dimensions of a scatter's updates along which two may hit the same element."""
    inputs, _, updates = scatter_operands(instruction)
    numbers, dims = instruction["numbers"], updates[0].dims
    batch = numbers.batch_part(range(len(dims)))
    vector_dim = numbers.index_vector_dim
    paired = [batch[at - (at > vector_dim)] for at in numbers.start_indices_batching_dims]
    scattered = [dim for dim in batch if dim not in paired and dims[dim] > 1]
    if instruction["unique"] or not scattered:
        return []
    windows = zip(numbers.window_dims(inputs[0].shape.rank), numbers.offset_dims, strict=True)
    sliding = [at for dim, at in windows if dim in numbers.start_index_map and dims[at] > 1]
    return sorted(scattered + sliding)


@define("scatter", Category.WHOLE)
class Scatter(Op):
    """Operands: inputs, indices, updates. Attributes: `numbers`, and `unique` for no collisions.

    A pass may add `is_sorted`, if it has proved that the indices never fall.
    """

    def infer(self, instruction: Instruction) -> Shape:
        require(len(instruction.operands) % 2 and instruction.operands[1:], "wrong operand count")
        inputs, indices, updates = scatter_operands(instruction)
        numbers = instruction["numbers"]
        numbers.check(inputs[0].shape, indices.shape)
        for alike in (inputs, updates):
            require(len({x.dims for x in alike}) == 1, "shapes differ")
        batch = tuple(numbers.batch_part(updates[0].dims))
        require(batch == numbers.batch_dims(indices.shape), "updates and indices do not match")
        window = zip(scatter_window(instruction), inputs[0].dims, strict=True)
        require(all(n <= max(m, 1) for n, m in window), "an update is larger than the input")
        require([x.dtype for x in inputs] == [x.dtype for x in updates], "types differ")
        require_callees(instruction, reducer_of(inputs))
        return one_or_tuple([x.shape for x in inputs])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        count, numbers, window = len(args) // 2, instruction["numbers"], scatter_window(instruction)
        results = [np.array(x) for x in args[:count]]
        indices = args[count]
        updates = args[count + 1 :]
        limits = results[0].shape
        for index in np.ndindex(updates[0].shape if results[0].size else (0,)):
            starts = _starts_of(numbers, indices, index)
            if all(0 <= start <= limits[dim] - window[dim] for dim, start in starts.items()):
                base = numbers.unshifted(index, 0, len(limits))
                at = tuple(position + starts.get(dim, 0) for dim, position in enumerate(base))
                pairs = [x[at] for x in results] + [x[index] for x in updates]
                new = evaluate(instruction.called[0], pairs)
                for result, value in zip(results, new if count > 1 else [new], strict=True):
                    result[at] = value
        return tuple(results) if count > 1 else results[0]

    def flops(self, instruction: Instruction) -> int:
        return instruction.operands[-1].shape.size

    def updated_operands(self, instruction: Instruction) -> int:
        return len(instruction.operands) // 2

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        grid = b.axes(instruction.operands[-1].dims)
        writes = scatter_writes(b, instruction, grid, grid)
        b.write(grid, writes, serial=tuple(grid[dim] for dim in colliding_dims(instruction)))


def scatter_writes(b: KernelBuilder, x: Instruction, index: Index, grid: Index) -> list[Write]:
    """Applies the element at `index` of a scatter's updates, if its start is in range."""
    inputs, indices, updates = scatter_operands(x)
    numbers, limits, window = x["numbers"], inputs[0].dims, scatter_window(x)
    target, fits = numbers.unshifted(index, b.index(0), len(limits)), b.constant(True, PRED)
    for dim, start in _read_starts(b, numbers, indices, index).items():
        last = limits[dim] - window[dim]
        fits &= (start >= 0) & (start <= min(last, start.dtype.highest))
        target[dim] += b.clamped_index(start, 0, last)
    old = [b.current(leaf, tuple(target), grid) for leaf in range(len(inputs))]
    new = b.call(x.called[0], old + [b.read(update, index) for update in updates])
    return [Write(leaf, tuple(target), value, fits) for leaf, value in enumerate(new)]


@define("fold-runs", Category.WHOLE, 4)
class FoldRuns(Op):
    """kiln's own: a scatter of sorted rows, in chunks that are independent of each other.

    Operands: the array, places of shape [chunks, length], a row for each place, and an identity.
    Each run of equal places is folded into the array's row there, if there is one. A chunk's last
    run may go on in the next, so its total is the second result instead.

    It calls a segmented scan's step, on (starts a run, value) twice.
    """

    def infer(self, instruction: Instruction) -> Shape:
        x, places, rows, init = instruction.operands
        require(places.shape.rank == 2 and places.dtype.is_signed, "wrong places")
        require(x.dims and rows.dims == places.dims + x.dims[1:], "the rows do not fit")
        require(init.shape == Shape(rows.dtype) == Shape(x.dtype.wide), "wrong types")
        require_callees(instruction, ([PRED, rows.dtype] * 2, [PRED, rows.dtype]))
        return tuple_shape([x.shape, Shape(rows.dtype, places.dims[:1] + x.dims[1:])])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        (x, places, rows, _), (step,) = args, instruction.called
        result, left_over, goes_on = np.array(x), [], np.zeros(x.shape[1:], bool)

        def total(first: Any, *rest: Any) -> Any:
            steps, start = (
                ([goes_on, np.asarray(row)] for row in rest),
                [goes_on, np.asarray(first)],
            )
            return [*fold_arrays(step, steps, start, evaluate)][-1][1]

        for own, chunk in zip(places, rows, strict=True):
            starts = np.flatnonzero(own[1:] != own[:-1]) + 1
            *runs, last = np.split(chunk, starts)
            left_over.append(total(*last))
            for place, run in zip(own[starts - 1], runs, strict=True):
                if 0 <= place < len(x):
                    result[place] = total(result[place].astype(rows.dtype), total(*run))
        return result, np.stack(left_over)

    def flops(self, instruction: Instruction) -> int:
        return instruction.operands[2].shape.size

    def updated_operands(self, instruction: Instruction) -> int:
        return 1

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        (x, places, rows, init), (step,) = instruction.operands, instruction.called
        chunk, at, *window = grid = b.axes(rows.dims)
        before, place, after = (b.read(places, (chunk, at + n)) for n in (-1, 0, 1))
        goes_on, is_last = b.constant(False, PRED), ~b.within(at + 1, places.dims[1])
        values = place.ne(before), b.read(rows, grid)
        _, total = b.scan(step, at, values, (goes_on, b.read(init, ())))
        is_done = ~is_last & place.ne(after) & (place >= 0) & (place < x.dims[0])
        # Nothing is loaded from the row -1.
        target = b.clamped_index(is_done.where(place, -1), -1, x.dims[0] - 1), *window
        _, new = b.call(step, [goes_on, b.current(0, target, grid).to(rows.dtype), goes_on, total])
        writes = (
            Write(0, target, new.to(x.dtype), is_done),
            Write(1, (chunk, *window), total, is_last),
        )
        b.write(grid, writes)
