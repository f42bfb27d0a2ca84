"""Which arrays live in host memory.

Kernels can reach every memory, so this decides only where buffers are, and what is counted where.
"""

from jax_kiln.codegen.analysis.dataflow import (
    Output,
    array_of,
    inputs_of,
    made_by,
    overwritten_inputs,
)
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import transfer_kind


def only_moves_data(x: Instruction) -> bool:
    is_plain = x.opcode in ("parameter", "tuple", "copy", "dynamic-update-slice")
    return is_plain or OPS[x.opcode].category is Category.MOVEMENT or not x.shape.leaves()[0].dims


def _flows(x: Instruction) -> list[tuple[Output, Output]]:
    """Pairs in which the second array is in host memory if the first is."""
    inputs = [array_of(each) for each in inputs_of(x)]
    same = [(inputs[n], Output(x, leaf)) for leaf, n in overwritten_inputs(x).items()]
    flows = []
    if x.opcode == "fusion" and all(map(only_moves_data, x.called[0].instructions)):
        flows += [(each, made) for each in inputs if each.shape.dims for made in made_by(x)]
    elif x.opcode == "while":
        for callee in x.called:
            same += [(each, Output(callee.parameters[0], n)) for n, each in enumerate(inputs)]
        same += zip(inputs, map(array_of, x.called[1].results), strict=True)
    elif x.opcode == "conditional":
        for branch, argument in zip(x.called, x.operands[1:], strict=True):
            given = enumerate(map(array_of, argument.operands))
            flows += [(each, Output(branch.parameters[0], n)) for n, each in given]
            flows += zip(map(array_of, branch.results), made_by(x), strict=True)
    return flows + same + [(second, first) for first, second in same]


def host_arrays(module: Module) -> set[Output]:
    """Those that were sent there, and what is cut out of them or pasted together from them."""
    instructions = module.host_instructions()
    memories = module.parameter_memories.items()
    pending = [Output(module.entry.parameters[n]) for n, kind in memories if kind != "device"]
    pending += [
        Output(x)
        for x in instructions
        if transfer_kind(x) == "copy-to-memory" and x["memory"] != "device"
    ]
    followers: dict[Output, list[Output]] = {}
    for first, second in (pair for x in instructions if pending for pair in _flows(x)):
        followers.setdefault(first, []).append(second)
    found = set[Output]()
    while pending:
        if (array := pending.pop()) not in found:
            found.add(array)
            pending += followers.get(array, ())
    return found
