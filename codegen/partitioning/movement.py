"""Rules for elementwise ops, and for those that move data by fixed distances."""

import math
from collections.abc import Iterator

from jax_kiln.codegen.partitioning.choices import Choice, ShardedFactors, cheapest, names_except
from jax_kiln.codegen.partitioning.halos import Reach, read_reach
from jax_kiln.codegen.partitioning.rules import on_shards, rule
from jax_kiln.codegen.partitioning.shards import Operands, Preference, ShardBuilder, Tree
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops import ELEMENTWISE
from jax_kiln.hlo.ops.movement import Padding, Range, padded_size
from jax_kiln.hlo.shape import Dims
from jax_kiln.hlo.sharding import WHOLE, Sharding

_MOST_SHIFTED_PIECES = 4

_SAME_PLACES = """all-reduce bitcast-convert collective-broadcast collective-permute copy
    copy-to-memory layout-constraint""".split()


@rule(*ELEMENTWISE, *_SAME_PLACES)
def _in_place(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    shared = min(x.shape.rank, operands[0].shape.rank)  # A bitcast may add or drop a dimension.
    *names, result = (names_except(each.shape.rank, [shared]) for each in (*x.operands, x))
    return on_shards(b, x, operands, preferred, ShardedFactors(names, result))


@rule("all-gather", "all-to-all", "reduce-scatter", "sort")
def _along_one_dimension(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    names = names_except(operands[0].shape.rank, [x["dimension"]])
    return on_shards(b, x, operands, preferred, ShardedFactors([names] * len(operands), names))


@rule("ragged-all-to-all")
def _ragged(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    names = [names_except(each.shape.rank, [0]) for each in operands]
    return on_shards(b, x, operands, preferred, ShardedFactors(names, names[1]))


@rule("cholesky", "fft", "topk", "triangular-solve")
def _batched(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    rank = operands[0].shape.rank
    inner = len(x["lengths"]) if x.opcode == "fft" else 1 if x.opcode == "topk" else 2
    names = names_except(rank, range(rank - inner, rank))
    return on_shards(b, x, operands, preferred, ShardedFactors([names] * len(operands), names))


@rule("broadcast")
def _broadcast(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    return on_shards(
        b, x, operands, preferred, ShardedFactors([x["dimensions"]], range(x.shape.rank))
    )


@rule("transpose")
def _transpose(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    return on_shards(
        b, x, operands, preferred, ShardedFactors([range(x.shape.rank)], x["dimensions"])
    )


@rule("iota")
def _iota(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    sharding = preferred.reduced() if preferred else Sharding.replicated(x.shape.rank)
    dim = x["dimension"]
    if sharding.dims[dim] == WHOLE:
        return b.share(x, [], sharding)
    dims = sharding.local_dims(x.dims)
    positions = b.positions(dims, dim, b.offset(sharding.dims[dim], dims[dim]))
    return b.sharded(x, sharding, b.convert(positions, x.dtype))


def _runs(old: Dims, new: Dims) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements before and after a reshape."""
    sides = [[dim for dim, size in enumerate(dims) if size > 1] for dims in (old, new)]
    while sides[0]:
        before, after = [sides[0].pop(0)], [sides[1].pop(0)]
        while excess := math.prod(old[d] for d in before) - math.prod(new[d] for d in after):
            (after if excess > 0 else before).append(sides[excess > 0].pop(0))
        yield before, after


def _reshaped(sharding: Sharding, old: Dims, new: Dims) -> Sharding:
    """As much of a sharding as a reshape keeps without moving anything."""
    result = Sharding.replicated(len(new))
    for before, after in _runs(old, new):
        if len(before) == len(after) == 1:
            result = result.with_dim(after[0], sharding.dims[before[0]])
            continue
        flat = WHOLE
        for dim in before:
            split = sharding.dims[dim]
            flat = flat.then(split if old[dim] % split.ways == 0 else WHOLE)
            if split.ways != old[dim]:
                break
        for dim in after:
            ways = math.gcd(flat.ways, new[dim])
            result, flat = result.with_dim(dim, flat.major(ways)), flat.minor(flat.ways // ways)
            if ways != new[dim]:
                break
    return result


def _matching(result: Sharding, old: Dims, new: Dims) -> Choice:
    """Halves of [4, 3] are no sharding of [3, 4], so each side gives up what the other lacks."""
    while (kept := _reshaped(operand := _reshaped(result, new, old), old, new)) != result:
        result = kept
    return Choice([operand], result)


@rule("reshape")
def _reshape(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    old, new = operands[0].shape.dims, x.dims
    requests = [each for each in (preferred, _reshaped(operands[0].sharding, old, new)) if each]
    choices = {each.result: each for each in (_matching(request, old, new) for request in requests)}
    choice = cheapest(b, x, operands, preferred, list(choices.values()))
    return b.share(x, choice.shards(b, operands), choice.result)


@rule("reverse")
def _reverse(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    names, sizes = range(x.shape.rank), {dim: x.dims[dim] for dim in x["dimensions"]}
    choice = ShardedFactors([names], names, must_divide=sizes).choose(b, x, operands, preferred)
    sharding = choice.result
    for dim in sizes:
        sharding = sharding.with_dim(dim, sharding.dims[dim].backwards())
    return b.share(x, choice.shards(b, operands), sharding)


def _shifting(
    b: ShardBuilder,
    x: Instruction,
    operands: Operands,
    preferred: Preference,
    dims: list[int],
) -> Choice:
    names = [range(each.shape.rank) for each in operands]
    return ShardedFactors(names, range(x.shape.rank), shifted=dims).choose(
        b, x, operands, preferred
    )


@rule("slice")
def _slice(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    sizes, ranges = operands[0].shape.dims, list(x["ranges"])
    shifted = [dim for dim, size in enumerate(sizes) if ranges[dim] != Range(0, size)]
    choice = _shifting(b, x, operands, preferred, shifted)
    (shard,), (have,) = choice.shards(b, operands), choice.operands
    for dim, split in enumerate(choice.result.dims):
        if split != WHOLE:
            (start, limit, stride), count = ranges[dim], split.size_of_part(x.dims[dim])
            reach = Reach(split, start, count * stride, (count - 1) * stride + 1)
            shard = read_reach(b, shard, have, dim, reach, limit)
            have, ranges[dim] = have.with_dim(dim, split), Range(0, reach.size, stride)
    return b.share(x, [shard], choice.result, ranges=tuple(ranges))


def dilated(
    b: ShardBuilder, shard: Instruction, dim: int, gap: int, fill: Instruction
) -> Instruction:
    """With `gap` elements after each, so that the shards still lie end to end."""
    padding = [Padding(0, gap, gap) if d == dim else Padding() for d in range(shard.shape.rank)]
    return b.make("pad", [shard, fill], padding=tuple(padding)) if gap else shard


@rule("pad")
def _pad(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    sizes, padding = operands[0].shape.dims, list(x["padding"])
    shifted = [dim for dim, each in enumerate(padding) if each != Padding()]
    choice = _shifting(b, x, operands, preferred, shifted)
    (shard, fill), have = choice.shards(b, operands), choice.operands[0]
    for dim in shifted:
        if (split := choice.result.dims[dim]) != WHOLE:
            (low, _, gap), count = padding[dim], split.size_of_part(x.dims[dim])
            limit = padded_size(sizes[dim], Padding(0, 0, gap))
            reach = Reach(split, -low, count, count)
            shard = read_reach(b, dilated(b, shard, dim, gap, fill), have, dim, reach, limit, fill)
            have, padding[dim] = have.with_dim(dim, split), Padding()
    return b.share(x, [shard, fill], choice.result, padding=tuple(padding))


@rule("concatenate")
def _concatenate(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    dim = x["dimension"]
    if len(operands) > _MOST_SHIFTED_PIECES:
        return _along_one_dimension(b, x, operands, preferred)
    choice = _shifting(b, x, operands, preferred, [dim])
    shards, split = choice.shards(b, operands), choice.result.dims[dim]
    if split == WHOLE:
        return b.share(x, shards, choice.result)
    count, start, result = split.size_of_part(x.dims[dim]), 0, None
    for piece, shard, have in zip(x.operands, shards, choice.operands, strict=True):
        reach = Reach(split, -start, count, count)
        result = read_reach(b, shard, have, dim, reach, piece.dims[dim], result)
        start += piece.dims[dim]
    assert result is not None
    return b.sharded(x, choice.result, result)
