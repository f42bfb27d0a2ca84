"""Drops optimisation barriers. After fusion there is nothing left for them to prevent."""

from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module


def _look_through(b: Builder, x: Instruction) -> Instruction | None:
    if x.opcode == "opt-barrier":
        return x.operands[0]
    if x.opcode == "get-tuple-element" and x.operands[0].opcode == "tuple":
        return b.element(x.operands[0], x["index"])
    return None


def remove_barriers(module: Module) -> bool:
    return rewrite_all(module, _look_through, ["opt-barrier"])
