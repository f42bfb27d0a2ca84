"""How often a kernel carries out each of its ops."""

import math

from jax_kiln.hlo.ir import CONTROL_FLOW, Computation, Instruction


def repeats_in(computation: Computation, times: int = 1) -> dict[Instruction, int]:
    """Through grids, loops and both branches. A loop of unknown length counts once."""
    repeats: dict[Instruction, int] = {}
    for x in computation.instructions:
        if x.opcode in (*CONTROL_FLOW, "fusion", "grid"):
            trips = math.prod(x["sizes"]) if x.opcode == "grid" else x.attrs.get("trips", 1)
            for callee in x.called:
                repeats |= repeats_in(callee, times * trips)
        elif x.opcode != "tuple":
            repeats[x] = times
    return repeats
