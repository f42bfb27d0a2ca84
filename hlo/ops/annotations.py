"""Ops that compute nothing, and say where or how an array is to be kept."""

from typing import Any, NamedTuple

from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require
from jax_kiln.hlo.shape import Shape
from jax_kiln.hlo.sharding import Sharding, are_independent


class Boundary(NamedTuple):
    """An array's sharding on both sides of the edge of a `manual` region."""

    outside: Sharding
    inside: Sharding


class _Annotation(Op):
    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0]


@define("sharding", Category.HOST, 1)
class ShardingConstraint(_Annotation):
    """Attribute: `sharding`."""

    def infer(self, instruction: Instruction) -> Shape:
        shape, sharding = instruction.operands[0].shape, instruction["sharding"]
        require(len(sharding.dims) == shape.rank, "the sharding has another rank")
        require(are_independent(sharding.splits), "no device holds some of the shards")
        return shape


@define("layout-constraint", Category.HOST, 1)
class LayoutConstraint(_Annotation):
    """Attribute: `layout`, from minor to major."""

    def infer(self, instruction: Instruction) -> Shape:
        shape = instruction.operands[0].shape
        require(sorted(instruction["layout"]) == list(range(shape.rank)), "the layout does not fit")
        return shape


@define("manual", Category.HOST)
class Manual(Op):
    """`shard_map`: calls a computation on each part of the split `axes`, with that part's shapes.

    `inputs` and `outputs` hold a `Boundary` for each operand and result.
    """

    def infer(self, instruction: Instruction) -> Shape:
        (body,) = instruction.called
        sides = (
            ([x.shape for x in instruction.operands], [x.shape for x in body.parameters], "inputs"),
            (instruction.shape.leaves(), body.root.shape.leaves(), "outputs"),
        )
        for outside, inside, name in sides:
            for outer, inner, boundary in zip(outside, inside, instruction[name], strict=True):
                fits = boundary.outside.local_shape(outer) == boundary.inside.local_shape(inner)
                require(fits, f"{outer} does not divide into {inner}")
        return instruction.shape
