"""A tiled complex product is four real ones."""

from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Shape


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    if not x.dtype.is_complex or not target.is_tiled(x):
        return None
    lhs, rhs = (b.convert(operand, x.dtype) for operand in x.operands)

    def product(left: str, right: str) -> Instruction:
        return b.make(
            x.opcode, [b.apply(left, lhs), b.apply(right, rhs)], Shape(x.dtype.part), **x.attrs
        )

    real = b.apply("subtract", product("real", "real"), product("imag", "imag"))
    return b.apply(
        "complex", real, b.apply("add", product("real", "imag"), product("imag", "real"))
    )
