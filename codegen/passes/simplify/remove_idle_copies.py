"""Drops copies to a memory that the array is known to be in. JAX asks for one on every result."""

from jax_kiln.codegen.analysis.memories import only_moves_data
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import COLLECTIVES


def _remove(computation: Computation, memories: dict[Instruction, str | None]) -> bool:
    """`memories` has None where it is not known yet, such as for a loop's state."""

    def remove(b: Builder, x: Instruction) -> Instruction | None:
        sources = {memories[each] for each in x.operands if each.dims}
        if x.opcode == "copy-to-memory":
            if memories[x.operands[0]] == x["memory"]:
                return x.operands[0]
            memories[x] = x["memory"]
        elif OPS[x.opcode].category is Category.HOST and x.opcode not in COLLECTIVES:
            memories.setdefault(x, None)
        else:
            memories[x] = "device" if sources <= {"device"} or not only_moves_data(x) else None
        return None

    return rewrite(computation, remove)


def remove_idle_copies(module: Module) -> bool:
    computations = module.host_computations()
    copies = [x for each in computations for x in each.instructions if x.opcode == "copy-to-memory"]
    if not copies:
        return False
    numbered = enumerate(module.entry.parameters)
    memories: dict[Instruction, str | None] = {
        x: module.parameter_memories.get(n, "device") for n, x in numbered
    }
    return any([_remove(computation, memories) for computation in computations])
