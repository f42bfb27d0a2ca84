"""Collectives as the runtime has them: on parts that lie one after another in memory."""

import math

from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.collectives import group_size


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """The moves that this adds are fused into whatever makes the operand and uses the result."""
    (operand,), members, dim = x.operands, group_size(x), x.attrs.get("dimension", 0)
    if members == 1:
        return operand
    if math.prod(x.dims[:dim]) == 1:
        return None
    if x.opcode != "all-gather":
        operand = b.move_parts(operand, members, dim, 0)
    made = b.make(x.opcode, [operand], called=x.called, groups=x["groups"], dimension=0)
    return made if x.opcode == "reduce-scatter" else b.move_parts(made, members, 0, dim)
