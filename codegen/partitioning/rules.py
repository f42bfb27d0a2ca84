"""The table of how each op runs on shards. An op without a rule runs on whole arrays."""

from collections.abc import Callable

from jax_kiln.codegen.partitioning.choices import ShardedFactors
from jax_kiln.codegen.partitioning.shards import (
    Operands,
    Preference,
    ShardBuilder,
    ShardedArray,
    Tree,
)
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Shape
from jax_kiln.hlo.sharding import Sharding

Rule = Callable[[ShardBuilder, Instruction, Operands, Preference], Tree]
"""Its last argument is the sharding that the result's user wants. It may return another."""

RULES: dict[str, Rule] = {}


def rule(*opcodes: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(opcodes, function))
        return function

    return register


def replicated(b: ShardBuilder, shape: Shape, made: Instruction) -> Tree:
    if not shape.is_tuple:
        return ShardedArray(shape, Sharding.replicated(shape.rank), made)
    pairs = zip(shape.elements, b.unpack(made), strict=True)
    return tuple(replicated(b, *pair) for pair in pairs)


def on_whole_arrays(
    b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
) -> Tree:
    return replicated(b, x.shape, b.append(x.clone([b.whole(each) for each in operands])))


def on_shards(
    b: ShardBuilder,
    x: Instruction,
    operands: Operands,
    preferred: Preference,
    factors: ShardedFactors,
) -> Tree:
    """For an op that is the same on a shard as on the whole."""
    choice = factors.choose(b, x, operands, preferred)
    return b.share(x, choice.shards(b, operands), choice.result)
