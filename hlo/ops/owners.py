"""The steps by which a CPU's threads share a scatter whose updates may collide.

Updates are a list, in equal chunks.
"""

from typing import Any

import numpy as np

from jax_kiln.hlo.dtypes import S32, U8
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import OPS, Category, Evaluate, Op, define, require
from jax_kiln.hlo.ops.indexing import colliding_dims, scatter_writes
from jax_kiln.hlo.scalar import KernelBuilder, Write
from jax_kiln.hlo.shape import Shape, tuple_shape

BUCKETS = 256


@define("bucket-rows", Category.WHOLE)
class BucketRows(Op):
    """kiln's own: the last step of a counting sort of each chunk, by a byte.

    Operands: cursors [chunks, BUCKETS], buckets [chunks, chunk], and lists of short rows. Each row
    goes to where its bucket's cursor points in its chunk, and that cursor then advances. A
    list's last row is repeated to fill the chunks.
    """

    def infer(self, instruction: Instruction) -> Shape:
        cursors, buckets, *lists = instruction.operands
        require(buckets.dtype is U8 and buckets.shape.rank == 2, "wrong buckets")
        require(cursors.dtype is S32 and cursors.dims == (buckets.dims[0], BUCKETS), "bad cursors")
        lengths = {x.dims[0] if x.dims else 0 for x in lists}
        require(len(lengths) == 1 and 0 < min(lengths) <= buckets.shape.size, "wrong lists")
        filled = (Shape(x.dtype, (buckets.shape.size, *x.dims[1:])) for x in lists)
        return tuple_shape([Shape(S32, cursors.dims), *filled])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        cursors, buckets, lists = np.array(args[0]), args[1], args[2:]
        results = [np.zeros((buckets.size, *x.shape[1:]), x.dtype) for x in lists]
        for n, bucket in enumerate(buckets.flat):
            chunk = n // buckets.shape[1]
            for result, x in zip(results, lists, strict=True):
                result[chunk * buckets.shape[1] + cursors[chunk, bucket]] = x[min(n, len(x) - 1)]
            cursors[chunk, bucket] += 1
        return cursors, *results

    def updated_operands(self, instruction: Instruction) -> int:
        return 1

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        _, buckets, *lists = instruction.operands
        (chunk, turn), length = b.axes(buckets.dims), lists[0].dims[0]
        grid, first = (chunk, turn), chunk * buckets.dims[1]
        cursor = chunk, b.to_index(b.read(buckets, grid).to(S32), 0, BUCKETS - 1)
        rank, source = b.current(0, cursor, grid), b.cap(first + turn, length - 1)
        target = first + b.clamped_index(rank, 0, turn.high)
        writes = [Write(0, cursor, rank + 1)]
        for leaf, x in enumerate(lists, 1):
            for inner in (tuple(map(b.index, each)) for each in np.ndindex(x.dims[1:])):
                writes.append(Write(leaf, (target, *inner), b.read(x, (source, *inner))))
        b.write(grid, writes, serial=(turn,))


@define("scatter-by-owner", Category.WHOLE, 4)
class ScatterByOwner(Op):
    """kiln's own: a scatter in which only the updates of one owner may collide, and none strays.

    Operands are a scatter's, and then bounds [chunks, owners + 1]. In each chunk, an owner has the
    updates from its bound up to the next. Attribute: `numbers`.
    """

    @staticmethod
    def _plain(instruction: Instruction) -> Instruction:
        plain = instruction.clone(instruction.operands[:3])
        plain.attrs["unique"] = False
        return plain

    def infer(self, instruction: Instruction) -> Shape:
        *_, updates, bounds = instruction.operands
        require(instruction["numbers"].batch_part(range(updates.shape.rank)) == [0], "not a list")
        require(bounds.shape.rank == 2 and bounds.dtype is S32, "wrong bounds")
        require(bounds.shape.size and updates.dims[0] % bounds.dims[0] == 0, "uneven chunks")
        return OPS["scatter"].infer(self._plain(instruction))

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        x, indices, updates, bounds = args
        edges = (bounds + len(updates) // len(bounds) * np.arange(len(bounds))[:, None]).T
        order = np.concatenate(list(map(np.arange, edges[:-1].flat, edges[1:].flat)))
        taken = [x, indices[order], updates[order]]
        return OPS["scatter"].reference(self._plain(instruction), taken, evaluate)

    def flops(self, instruction: Instruction) -> int:
        return instruction.operands[2].shape.size

    def updated_operands(self, instruction: Instruction) -> int:
        return 1

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        *_, updates, bounds = instruction.operands
        (chunks, edges), (length, *row) = bounds.dims, updates.dims
        size = length // chunks
        owner, chunk, turn, *window = grid = b.axes((edges - 1, chunks, size, *row))
        first, end = (b.clamped_index(b.read(bounds, (chunk, owner + n)), 0, size) for n in (0, 1))
        is_own = b.within(turn - first, size) & b.within(end - 1 - turn, size)
        index = chunk * size + turn, *window
        writes = scatter_writes(b, self._plain(instruction), index, grid)
        sliding = [index[dim] for dim in colliding_dims(self._plain(instruction)) if dim]
        b.write(grid, [x._replace(mask=is_own) for x in writes], serial=(chunk, turn, *sliding))
