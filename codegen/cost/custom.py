"""What users' custom calls cost, as far as they have said."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Shape


class Cost(NamedTuple):
    """The cost of one call. What is left out is estimated."""

    flops: float = 0
    bytes_accessed: float | None = None
    seconds: float | None = None


costs: dict[str, Callable[[Sequence[Shape], Sequence[Shape]], Cost]] = {}
"""By target. Each function takes the shapes of the operands and of the results."""


def cost_of(call: Instruction) -> tuple[float, float, float | None]:
    operands, results = [x.shape for x in call.operands], call.shape.leaves()
    declared = costs.get(call["target"])
    flops, nbytes, seconds = declared(operands, results) if declared else Cost()
    return flops, sum(x.nbytes for x in operands + results) if nbytes is None else nbytes, seconds
