"""Which way an array will lie in memory, before layouts are known."""

from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS

_PATIENCE = 8


def contiguous_dimension(x: Instruction) -> int | None:
    """The last that varies, in the array that `x` comes from by transposes and elementwise ops."""
    places = list(range(x.shape.rank))  # For each dimension of `x`, which it is of the first.
    for _ in range(_PATIENCE):
        if x.opcode == "transpose":
            places = [places[x["dimensions"].index(dim)] for dim in range(len(places))]
        elif OPS[x.opcode].category is not Category.ELEMENTWISE:
            break
        x = next((each for each in x.operands if each.opcode != "broadcast"), x.operands[0])
    varying = [dim for dim, size in enumerate(x.dims) if size > 1]
    return places[varying[-1]] if varying else None
