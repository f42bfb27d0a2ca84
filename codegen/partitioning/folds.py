"""Rules for reductions, dots, convolutions and windows."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax_kiln.codegen.partitioning.choices import Choice, Names, ShardedFactors
from jax_kiln.codegen.partitioning.halos import Reach, read_reach
from jax_kiln.codegen.partitioning.movement import dilated
from jax_kiln.codegen.partitioning.rules import on_shards, rule
from jax_kiln.codegen.partitioning.shards import (
    Operands,
    Preference,
    ShardBuilder,
    ShardedArray,
    Tree,
)
from jax_kiln.hlo.builder import Input
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.reduction import identity, monoid
from jax_kiln.hlo.ops.window import Window
from jax_kiln.hlo.shape import placed
from jax_kiln.hlo.sharding import WHOLE, Sharding, joined


def without_padding(
    b: ShardBuilder,
    factors: ShardedFactors,
    choice: Choice,
    operands: Operands,
    number: int,
    fill: Input,
) -> Instruction:
    """An operand's shard, with `fill` in the padding of the dimensions that are folded away."""
    x, sharding = operands[number], choice.operands[number]
    shard = b.shard(x, sharding)
    for dim, name in enumerate(factors.operands[number]):
        if name not in factors.result:
            shard = b.masked(shard, dim, sharding.dims[dim], x.shape.dims[dim], fill)
    return shard


@rule("reduce")
def _reduce(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    count, rank, opcode = len(operands) // 2, operands[0].shape.rank, monoid(x.called[0])
    kept = [dim for dim in range(rank) if dim not in x["dimensions"]]
    names: list[Names] = [*[range(rank)] * count, *[()] * count]
    factors = ShardedFactors(names, kept, opcode or "add")
    choice = factors.choose(b, x, operands, preferred)
    inits, terms = [b.whole(init) for init in operands[count:]], choice.result.unreduced
    if opcode:
        shard = without_padding(b, factors, choice, operands, 0, identity(opcode, x.dtype))
        init = b.as_one_term(inits[0], terms, opcode)
        return b.share(x, [shard, init], choice.result)

    # Such as argmax: every device folds all the partial results, in the order of their parts.
    shards = [without_padding(b, factors, choice, operands, n, inits[n]) for n in range(count)]
    sharding = choice.result.reduced()
    made = b.like(x, shards + inits, sharding)
    if terms != WHOLE:
        across = joined(choice.operands[0].dims[dim] for dim in sorted(x["dimensions"]))
        groups = across.groups(joined([b.manual, *sharding.dims]))
        partials = [b.reshape(each, (1, *each.dims)) for each in b.unpack(made)]
        gathered = [b.make("all-gather", [each], groups=groups, dimension=0) for each in partials]
        made = b.like(x, gathered + inits, sharding, dimensions=(0,))
    return b.sharded(x, sharding, made)


@rule("dot")
def _dot(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference) -> Tree:
    sides, result = [], dict[Hashable, None]()
    for side, operand in enumerate(operands):
        batch, free, inner = x["numbers"].roles(side, operand.shape.rank)
        roles = {"batch": batch, side: free, "inner": inner}
        names = {dim: (role, n) for role, dims in roles.items() for n, dim in enumerate(dims)}
        sides.append([names[dim] for dim in sorted(names)])
        result |= dict.fromkeys(names[dim] for dim in batch + free)
    factors = ShardedFactors(sides, list(result))
    choice = factors.choose(b, x, operands, preferred)
    shards = [without_padding(b, factors, choice, operands, side, 0) for side in (0, 1)]
    return b.share(x, shards, choice.result)


def _under_windows(
    b: ShardBuilder,
    x: ShardedArray,
    shard: Instruction,
    have: Sharding,
    reaches: dict[int, tuple[Window, Reach]],
    fill: Instruction,
) -> Instruction:
    """All that this device's windows cover, with padding and dilation written out."""
    for dim, (window, reach) in reaches.items():
        limit = (x.shape.dims[dim] - 1) * window.base_dilation + 1
        shard = dilated(b, shard, dim, window.base_dilation - 1, fill)
        shard = read_reach(b, shard, have, dim, reach, limit, fill)
        have = have.with_dim(dim, reach.split)
    return shard


def _local_windows(
    x: Instruction, result: Sharding, inputs: Sequence[int], outputs: Sequence[int]
) -> tuple[tuple[Window, ...], dict[int, tuple[Window, Reach]]]:
    """The windows on a shard, and for each split input dimension its own window and reach."""
    windows, reaches = list(x["window"]), {}
    for n, (window, dim, output) in enumerate(zip(x["window"], inputs, outputs, strict=True)):
        split = result.dims[output]
        if split != WHOLE and window != Window():
            count = split.size_of_part(x.shape.leaves()[0].dims[output])
            size = (count - 1) * window.stride + (window.size - 1) * window.window_dilation + 1
            reaches[dim] = window, Reach(split, -window.padding_low, count * window.stride, size)
            windows[n] = window._replace(padding_low=0, padding_high=0, base_dilation=1)
    return tuple(windows), reaches


def _is_short(window: Window, size: int) -> bool:
    """A window as long as the array, such as a cumulative sum's, would need all of it anyway."""
    span = (window.size - 1) * window.window_dilation
    return window.size == 1 or 2 * span < size * window.base_dilation


@rule("reduce-window")
def _reduce_window(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    count, sizes = len(operands) // 2, operands[0].shape.dims
    names = [dim if _is_short(each, sizes[dim]) else None for dim, each in enumerate(x["window"])]
    shifted = [dim for dim, each in enumerate(x["window"]) if each != Window()]
    factors = ShardedFactors([*[names] * count, *[()] * count], names, shifted=shifted)
    choice = factors.choose(b, x, operands, preferred)
    shards, dims = choice.shards(b, operands), range(len(sizes))
    windows, reaches = _local_windows(x, choice.result, dims, dims)
    for n, init in enumerate(shards[count:]):
        shards[n] = _under_windows(b, operands[n], shards[n], choice.operands[n], reaches, init)
    return b.share(x, shards, choice.result, window=windows)


@rule("select-and-scatter")
def _select_and_scatter(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    """Only windows that tile the input exactly stay within their shards."""
    counts = operands[1].shape.dims
    tiling = [
        each == Window(each.size, each.size) and size == count * each.size
        for each, size, count in zip(x["window"], x.dims, counts, strict=True)
    ]
    names = [dim if tiles else None for dim, tiles in enumerate(tiling)]
    even: dict[Hashable, int] = {dim: n for dim, n in enumerate(counts) if n != x.dims[dim]}
    return on_shards(
        b, x, operands, preferred, ShardedFactors([names, names, ()], names, must_divide=even)
    )


@rule("convolution")
def _convolution(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    orders, sizes = x["numbers"].orders(), operands[0].shape.dims
    pairs = list(enumerate(zip(x["window"], orders[0][2:], strict=True)))
    space = [n if _is_short(window, sizes[dim]) else None for n, (window, dim) in pairs]
    kind = "batch_groups" if x["batch_groups"] > 1 else "feature_groups"
    roles: tuple[Names, ...] = ("batch", "in"), ("out", "in"), ("batch", "out")
    if x["batch_groups"] > 1:
        roles = ("group", "in"), ("group", "in"), (None, "group")
    elif x["feature_groups"] > 1:
        roles = ("batch", "group"), ("group", None), ("batch", "group")
    tails: tuple[Sequence[Any], ...] = space, [None] * len(space), space
    *names, result = (placed([*roles[n], *tails[n]], orders[n]) for n in range(3))
    shifted = [n for n, (window, _) in pairs if window != Window()]
    factors = ShardedFactors(names, result, must_divide={"group": x[kind]}, shifted=shifted)
    choice = factors.choose(b, x, operands, preferred)

    image, kernel = (without_padding(b, factors, choice, operands, side, 0) for side in (0, 1))
    windows, reaches = _local_windows(x, choice.result, orders[0][2:], orders[2][2:])
    zero = b.full(0, image.dtype)
    image = _under_windows(b, operands[0], image, choice.operands[0], reaches, zero)
    groups = {kind: choice.result.dims[orders[2][1]].size_of_part(x[kind])}
    return b.share(x, [image, kernel], choice.result, window=windows, **groups)
