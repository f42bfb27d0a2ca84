"""Custom calls. Some run on one device, some on each shard, and some say themselves how to."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln.codegen.expansions.calls import inline_all
from jax_kiln.codegen.extensions import custom_partitioners
from jax_kiln.codegen.partitioning.choices import ShardedFactors, names_except
from jax_kiln.codegen.partitioning.rules import on_whole_arrays, replicated
from jax_kiln.codegen.partitioning.shards import Operands, ShardBuilder, ShardedArray, Tree
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.shape import Shape
from jax_kiln.hlo.sharding import WHOLE, Sharding
from jax_kiln.support.errors import Unimplemented

_ON_EACH_SHARD = "xla_ffi_partitioned_python_cpu_callback"


class Partitioned(NamedTuple):
    """A custom call as each device's code, and the shardings that this code takes and gives.

    With no code, the call only looked at its one operand, and returns it.
    """

    module: Module | None
    operands: list[Sharding]
    results: list[Sharding]


def _sharded_tree(
    b: ShardBuilder, shape: Shape, shardings: Sequence[Sharding], made: Instruction
) -> Tree:
    results = tuple(map(ShardedArray, shape.leaves(), shardings, b.unpack(made)))
    return results if shape.is_tuple else results[0]


def _partition_by_callback(
    b: ShardBuilder, x: Instruction, operands: Operands, preferences: list[Sharding]
) -> Tree:
    have = [each.sharding.reduced() for each in operands]
    module, wanted, results = custom_partitioners[x["target"]](x, have, preferences, b.device_count)
    if module is None:
        return operands[0]
    if b.manual != WHOLE:
        raise Unimplemented(f"kiln cannot compile custom_partitioning in shard_map, at {x.source}.")
    inline_all(module)
    shards = [b.shard(each, sharding) for each, sharding in zip(operands, wanted, strict=True)]
    return _sharded_tree(b, x.shape, results, b.inline(module.entry, shards))


def _on_one_device(b: ShardBuilder, x: Instruction, operands: Operands) -> Tree:
    def call(inner: Builder, arguments: Instruction) -> Instruction:
        return inner.append(x.clone(inner.unpack(arguments)))

    arguments, nothing = b.tuple([b.whole(each) for each in operands]), b.tuple([])
    branches = [
        b.function("call", [arguments.shape], call),
        b.function("skip", [nothing.shape], lambda inner, _: inner.zeros(x.shape)),
    ]
    others = [device for device in range(b.device_count) if device != x["device"]]
    skips = b.by_device((device in others for device in range(b.device_count)), S32)
    made = b.make("conditional", [skips, arguments, nothing], called=branches)
    shared = [
        b.make("collective-broadcast", [each], groups=((x["device"], *others),))
        if each.shape.is_array
        else each
        for each in b.unpack(made)
    ]
    return replicated(b, x.shape, b.nested(x.shape, iter(shared)))


def _in_batches(b: ShardBuilder, x: Instruction, operands: Operands, preferred: Sharding) -> Tree:
    """Padding is not allowed, since a handler may refuse what it finds there."""
    batch = x["batch_rank"]
    shapes = [*(each.shape for each in operands), x.shape.leaves()[0]]
    *names, result = (names_except(each.rank, range(batch, each.rank)) for each in shapes)
    factors = ShardedFactors(names, result, must_divide=dict(enumerate(shapes[0].dims[:batch])))
    choice = factors.choose(b, x, operands, preferred)
    leaves, splits = x.shape.leaves(), choice.result.dims[:batch]
    shardings = [Sharding(splits + (WHOLE,) * (leaf.rank - batch)) for leaf in leaves]
    shape = x.shape.with_leaves(map(Sharding.local_shape, shardings, leaves))
    made = b.make(x.opcode, choice.shards(b, operands), shape, **x.attrs)
    return _sharded_tree(b, x.shape, shardings, made)


def partition_call(
    b: ShardBuilder, x: Instruction, operands: Operands, preferences: list[Sharding]
) -> Tree:
    if x["target"] in custom_partitioners:
        return _partition_by_callback(b, x, operands, preferences)
    if x["target"] == _ON_EACH_SHARD:
        shards = [b.shard(each, each.sharding.reduced()) for each in operands]
        return replicated(b, x.shape, b.append(x.clone(shards)))
    if x.attrs.get("device") is not None and b.manual == WHOLE:
        return _on_one_device(b, x, operands)
    if x.attrs.get("batch_rank") and operands and preferences:
        return _in_batches(b, x, operands, preferences[0])
    return on_whole_arrays(b, x, operands, None)
