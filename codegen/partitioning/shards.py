"""Arrays as the devices hold them, and a builder for the code that each device runs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax_kiln.codegen.partitioning.resharding import Move, Resharding, plan
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder, Input
from jax_kiln.hlo.dtypes import PRED, S32, S64, DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.reduction import identity
from jax_kiln.hlo.shape import Shape, with_size
from jax_kiln.hlo.sharding import WHOLE, Sharding, Split, joined


class ShardedArray:
    """One array, in each sharding that it has been needed in so far.

    A shard that reaches beyond the array's end is padded with anything at all.
    """

    def __init__(
        self,
        shape: Shape,
        sharding: Sharding,
        shard: Instruction,
        copies: dict[Sharding, Instruction] | None = None,
    ) -> None:
        self.shape, self.sharding = shape, sharding
        self.copies = {} if copies is None else copies
        self.copies[sharding] = shard

    @property
    def shard(self) -> Instruction:
        return self.copies[self.sharding]


Tree = ShardedArray | tuple["Tree", ...]
PreferenceTree = Sharding | dict[int, "PreferenceTree"] | None
"""The sharding that a value's user wants. A tuple's is by element."""
Preference = Sharding | None
"""The same, for one array."""
Operands = Sequence[ShardedArray]


def index_type(size: int) -> DType:
    return S32 if size < 1 << 30 else S64


class ShardBuilder(Builder):
    def __init__(self, target: Target, device_count: int, manual: Split = WHOLE) -> None:
        super().__init__()
        self.target, self.device_count = target, device_count
        self.manual = manual
        """Inside `shard_map`, the parts that have arrays of their own."""

    def inner(self) -> "ShardBuilder":
        b = ShardBuilder(self.target, self.device_count, self.manual)
        b.source = self.source
        return b

    def like(
        self, x: Instruction, operands: Sequence[Instruction], result: Sharding, **attrs: Any
    ) -> Instruction:
        """The op of `x` on other operands."""
        shape = x.shape if x.shape.is_tuple else result.local_shape(x.shape)
        return self.make(x.opcode, operands, shape, x.called, **(x.attrs | attrs))

    def sharded(self, x: Instruction, sharding: Sharding, made: Instruction) -> Tree:
        """`made` as this device's share of `x`."""
        if not x.shape.is_tuple:
            return ShardedArray(x.shape, sharding, made)
        pairs = zip(x.shape.elements, self.unpack(made), strict=True)
        return tuple(ShardedArray(shape, sharding, each) for shape, each in pairs)

    def share(
        self, x: Instruction, shards: Sequence[Instruction], result: Sharding, **attrs: Any
    ) -> Tree:
        """This device's share of `x`, which is its op on `shards`."""
        return self.sharded(x, result, self.like(x, shards, result, **attrs))

    # What differs between devices

    def offset(self, split: Split, step: int, start: int = 0) -> Instruction:
        """`start`, and a `step` further for each part before the device's."""
        offsets = (start + part * step for part in split.parts or (0,))
        return self.by_device(offsets, index_type(abs(start) + split.ways * abs(step)))

    def positions(self, dims: Sequence[int], dim: int, first: Instruction) -> Instruction:
        return self.apply("add", self.iota(dims, dim, first.dtype), first)

    def is_within(self, positions: Instruction, size: int) -> Instruction:
        above, below = self.compare(positions, "GE", 0), self.compare(positions, "LT", size)
        return self.apply("and", above, below)

    def where(self, condition: Instruction, x: Instruction, otherwise: Input) -> Instruction:
        condition = condition if condition.dims else self.broadcast(condition, x.dims, ())
        return self.select(condition, x, otherwise)

    def masked(
        self, shard: Instruction, dim: int, split: Split, size: int, fill: Input
    ) -> Instruction:
        """With `fill` in the padding along `dim`, where the whole array has `size` elements."""
        if size % split.ways == 0:
            return shard
        positions = self.positions(shard.dims, dim, self.offset(split, shard.dims[dim]))
        return self.where(self.compare(positions, "LT", size), shard, fill)

    def as_one_term(
        self, x: Instruction, terms: Split, reduction: str, of: Split = WHOLE
    ) -> Instruction:
        """Leaves `x` on only one of the `terms` within each part `of` them."""
        if terms == WHOLE:
            return x
        firsts: dict[int, int] = {}
        is_first = (
            firsts.setdefault(of.part(device), term) == term
            for device, term in enumerate(terms.parts)
        )
        return self.where(self.by_device(is_first, PRED), x, identity(reduction, x.dtype))

    # Resharding

    def _plan(self, x: ShardedArray, goal: Sharding) -> tuple[Resharding, Sharding]:
        plans = (
            (plan(self.target, x.shape, start, goal, self.manual, self.device_count), start)
            for start in x.copies
        )
        return min(plans, key=lambda pair: pair[0].seconds)

    def seconds_to_reshard(self, x: ShardedArray, goal: Sharding) -> float:
        return 0.0 if goal in x.copies or not x.shape.size else self._plan(x, goal)[0].seconds

    def shard(self, x: ShardedArray, goal: Sharding) -> Instruction:
        if goal not in x.copies and not x.shape.size:
            x.copies[goal] = self.zeros(goal.local_shape(x.shape))
        elif goal not in x.copies:
            (_, moves), now = self._plan(x, goal)
            for move in moves:
                x.copies[move.result] = self._move(x.copies[now], x.shape, now, move)
                now = move.result
        return x.copies[goal]

    def whole(self, x: ShardedArray) -> Instruction:
        return self.shard(x, Sharding.replicated(x.shape.rank))

    def resharded(self, x: ShardedArray, goal: Sharding) -> ShardedArray:
        return ShardedArray(x.shape, goal, self.shard(x, goal), x.copies)

    def _move(self, x: Instruction, shape: Shape, before: Sharding, move: Move) -> Instruction:
        kind, after, across, coarser, finer = move
        dims = after.local_dims(shape.dims)
        if kind == "mask":
            return self.as_one_term(x, after.unreduced, after.reduction, before.unreduced)
        if kind == "collective-permute":
            return self.make(kind, [x], pairs=self._pairs(before, after))
        if kind == "place":
            padded = with_size(dims, coarser, x.dims[coarser] * across.ways)
            start, blank = self.offset(across, x.dims[coarser]), identity(after.reduction, x.dtype)
            x = self.dynamic_update(self.full(blank, x.dtype, padded), x, coarser, start)
            return self.slice(x, coarser, 0, dims[coarser])
        if kind in ("slice", "reduce-scatter", "all-to-all"):
            x = self.pad(x, finer, 0, dims[finer] * across.ways - x.dims[finer])
        if kind == "slice":
            return self.dynamic_slice(x, finer, self.offset(across, dims[finer]), dims[finer])

        kept = after if kind in ("all-reduce", "all-gather") else before
        if kind == "reduce-scatter":
            kept = kept.reduced()
        elif kind == "all-to-all":
            kept = kept.with_dim(coarser, after.dims[coarser])
        groups = across.groups(joined([self.manual, *kept.splits]))
        if kind in ("all-reduce", "reduce-scatter"):
            attrs: dict[str, Any] = {"dimension": finer} if kind == "reduce-scatter" else {}
            reducer = self.binary_function(before.reduction, x.dtype)
            return self.make(kind, [x], called=[reducer], groups=groups, **attrs)
        if kind == "all-gather":
            x = self.make(kind, [x], groups=groups, dimension=coarser)
        else:
            x = self.all_to_all(x, groups, finer, coarser)
        return x if x.dims == dims else self.slice(x, coarser, 0, dims[coarser])

    def _pairs(self, before: Sharding, after: Sharding) -> tuple[tuple[int, int], ...]:
        """Devices that have the right shard already send it to themselves."""
        has, wants = (joined([self.manual, *each.splits]) for each in (before, after))
        staying = [n for n in range(self.device_count) if has.part(n) == wants.part(n)]
        moving = sorted(set(range(self.device_count)) - set(staying))
        pairs = zip(sorted(moving, key=has.part), sorted(moving, key=wants.part), strict=True)
        return tuple(sorted([*pairs, *((n, n) for n in staying)]))


def total_ways(splits: Iterable[Split]) -> int:
    return math.prod(split.ways for split in splits)
