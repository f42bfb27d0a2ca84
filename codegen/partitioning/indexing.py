"""Rules for ops whose indices come from data. The array that is indexed stays where it is."""

from jax_kiln.codegen.partitioning.choices import Names, ShardedFactors
from jax_kiln.codegen.partitioning.folds import without_padding
from jax_kiln.codegen.partitioning.rules import rule
from jax_kiln.codegen.partitioning.shards import (
    Operands,
    Preference,
    ShardBuilder,
    ShardedArray,
    Tree,
    index_type,
)
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.indexing import GatherNumbers, scatter_window
from jax_kiln.hlo.ops.reduction import identity, monoid
from jax_kiln.hlo.shape import Dims, Shape, picked
from jax_kiln.hlo.sharding import WHOLE, Sharding, Split


def _clamped(b: ShardBuilder, index: Instruction, low: int, high: int, dtype: DType) -> Instruction:
    """In a signed type that holds both bounds."""
    bits = max(index.dtype.bits, dtype.bits)
    wide = b.convert(index, dtypes.integer(bits, index.dtype.is_signed))
    return b.convert(b.apply("clamp", max(low, wide.dtype.lowest), wide, high), dtype)


def _from_owners(
    b: ShardBuilder,
    x: Instruction,
    sharding: Sharding,
    made: Instruction,
    owns: list[Instruction],
    preferred: Preference,
) -> Tree:
    """Sums the devices' answers, which are 0 unless all of `owns` hold. It adds their bits, since
    a sum of floats would flush subnormals and quieten NaNs."""
    if not owns:
        return b.sharded(x, sharding, made)
    is_exact = x.dtype.is_float and x.dtype.bits >= 8
    made = b.bitcast(made, x.dtype.storage) if is_exact else made
    for each in owns:
        made = b.where(each, made, identity("add", made.dtype))
    total = ShardedArray(Shape(made.dtype, x.dims), sharding, made)
    sharding = (preferred or sharding).reduced()
    return b.sharded(x, sharding, b.bitcast(b.shard(total, sharding), x.dtype))


@rule("dynamic-slice")
def _dynamic_slice(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    sizes = operands[0].shape.dims
    result = [dim if x.dims[dim] == size else None for dim, size in enumerate(sizes)]
    names = [dim if x.dims[dim] in (1, size) else None for dim, size in enumerate(sizes)]
    choice = ShardedFactors([names, *[()] * len(sizes)], result).choose(b, x, operands, preferred)
    (shard, *starts), owns = choice.shards(b, operands), []
    for dim, split in enumerate(choice.operands[0].dims):
        if split != WHOLE and result[dim] is None:
            starts[dim] = _local_start(b, starts[dim], split, sizes[dim], 1)
            owns.append(b.is_within(starts[dim], shard.dims[dim]))
    made = b.like(x, [shard, *starts], choice.result, sizes=choice.result.local_dims(x.dims))
    return _from_owners(b, x, choice.result, made, owns, preferred)


def _local_start(
    b: ShardBuilder, start: Instruction, split: Split, size: int, length: int
) -> Instruction:
    """Where a slice of `length` elements begins, counted from the start of this device's shard."""
    offset = b.offset(split, split.size_of_part(size))
    return b.apply("subtract", _clamped(b, start, 0, size - length, offset.dtype), offset)


@rule("dynamic-update-slice")
def _dynamic_update(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    """Each device rewrites the box of the update's size that is nearest to it in its own shard."""
    lengths, names = operands[1].shape.dims, range(x.shape.rank)
    partial = [dim for dim in names if lengths[dim] < x.dims[dim]]
    updated = [None if dim in partial else dim for dim in names]
    choice = ShardedFactors([names, updated, *[()] * len(names)], names).choose(
        b, x, operands, preferred
    )
    (shard, update, *starts), covers = choice.shards(b, operands), {}
    for dim in partial:
        if (split := choice.result.dims[dim]) != WHOLE:
            length, room = lengths[dim], min(lengths[dim], shard.dims[dim])
            start = _local_start(b, starts[dim], split, x.dims[dim], length)
            starts[dim] = b.apply("clamp", 0, start, shard.dims[dim] - room)
            covers[dim] = b.apply("subtract", starts[dim], start)
            padded = b.pad(update, dim, room, room)
            update = b.dynamic_slice(padded, dim, b.apply("add", covers[dim], room), room)
    if covers:
        old = b.make("dynamic-slice", [shard, *starts], sizes=update.dims)
        for dim, first in covers.items():
            is_covered = b.is_within(b.positions(old.dims, dim, first), lengths[dim])
            update = b.where(is_covered, update, old)
    return b.share(x, [shard, update, *starts], choice.result)


def _names(
    numbers: GatherNumbers, array: Shape, indices: Shape, window: Dims
) -> tuple[Names, Names, Names]:
    """The factors of the array, the indices, and what is gathered or scattered."""
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    paired = dict(pairs)
    of_indices = [
        None if dim == numbers.index_vector_dim else paired.get(dim, ("index", dim))
        for dim in range(indices.rank)
    ]
    looked_up = numbers.start_index_map
    covered = [dim for dim, n in enumerate(array.dims) if window[dim] == n and dim not in looked_up]
    single = [dim for dim in looked_up if window[dim] == 1]
    walked = [dim for dim in covered if dim not in numbers.collapsed_slice_dims]
    splittable = {*walked, *single, *paired.values()}
    moved = [name for dim, name in enumerate(of_indices) if dim != numbers.index_vector_dim]
    for place, dim in zip(numbers.offset_dims, numbers.window_dims(array.rank), strict=True):
        moved.insert(place, dim if dim in covered else None)
    return [dim if dim in splittable else None for dim in range(array.rank)], of_indices, moved


def _local_indices(
    b: ShardBuilder,
    numbers: GatherNumbers,
    indices: Instruction,
    array: ShardedArray,
    sharding: Sharding,
    clamps: bool,
) -> tuple[Instruction, dict[int, Instruction]]:
    """Indices into this device's shard, and their components along the split dimensions."""
    at, dims = numbers.index_vector_dim, array.shape.dims
    if all(sharding.dims[dim] == WHOLE for dim in numbers.start_index_map):
        return indices, {}
    vectors = b.reshape(indices, (*indices.dims, 1)) if at == indices.shape.rank else indices
    dtype, margin, components = index_type(2 * max(dims)), int(not clamps), {}
    for n, dim in enumerate(numbers.start_index_map):
        split, component = sharding.dims[dim], b.slice(vectors, at, n, n + 1)
        component = _clamped(b, component, -margin, dims[dim] - 1 + margin, dtype)
        offset = b.convert(b.offset(split, split.size_of_part(dims[dim])), dtype)
        components[dim] = b.apply("subtract", component, offset)
    split_ones = {dim: each for dim, each in components.items() if sharding.dims[dim] != WHOLE}
    return b.concatenate(list(components.values()), at), split_ones


@rule("gather")
def _gather(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    (array, indices), numbers = operands, x["numbers"]
    *names, result = _names(numbers, array.shape, indices.shape, x["sizes"])
    choice = ShardedFactors(names, result).choose(b, x, operands, preferred)
    shard, starts = choice.shards(b, operands)
    starts, components = _local_indices(b, numbers, starts, array, choice.operands[0], clamps=True)
    sizes = tuple(map(min, x["sizes"], shard.dims))
    made = b.like(x, [shard, starts], choice.result, sizes=sizes)
    batch = numbers.batch_part(range(x.shape.rank))
    owns = []
    for dim, each in components.items():
        is_here = b.reshape(b.is_within(each, shard.dims[dim]), picked(made.dims, batch))
        owns.append(b.broadcast(is_here, made.dims, batch))
    return _from_owners(b, x, choice.result, made, owns, preferred)


@rule("scatter")
def _scatter(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    """A device drops the updates that miss its shard. If their order does not matter, devices can
    also each apply some of the updates."""
    count, numbers, opcode = len(operands) // 2, x["numbers"], monoid(x.called[0])
    result, *names = _names(numbers, operands[0].shape, operands[count].shape, scatter_window(x))
    if not opcode:
        names = [[name if name in result else None for name in each] for each in names]
    factors = ShardedFactors(
        [*[result] * count, names[0], *[names[1]] * count], result, opcode or "add"
    )
    choice = factors.choose(b, x, operands, preferred)
    shards, unique = choice.shards(b, operands), x["unique"]
    array, sharding = operands[0], choice.operands[0]
    shards[count], _ = _local_indices(b, numbers, shards[count], array, sharding, clamps=False)
    if opcode and choice.result.unreduced != WHOLE:
        shards[0] = b.as_one_term(shards[0], choice.result.unreduced, opcode)
        shards[2] = without_padding(b, factors, choice, operands, 2, identity(opcode, x.dtype))
        unique = False  # The padding's indices may be anything.
    return b.share(x, shards, choice.result, unique=unique)
