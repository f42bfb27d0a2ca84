"""One kernel from fusions that share a launch."""

import itertools
from collections.abc import Sequence

from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.interleaving import join_interleaved
from jax_kiln.codegen.kernel.ir import Kernel, Nest
from jax_kiln.codegen.kernel.lowering import Lowering, buffer_for
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.ir import Instruction


def lower_joined(fusion: Instruction, parts: Sequence[Instruction], target: Target) -> Kernel:
    """The parts' results are the fusion's, in their order."""
    numbers, nests = itertools.count(len(fusion.operands)), list[Nest]()
    for x in parts:
        buffers = [*(y["number"] for y in x.operands), *(next(numbers) for _ in x.shape.leaves())]
        nests += map(simplify_axes, join_interleaved(Lowering(target).nests_of(x, buffers, {})))
    shapes = [x.shape for x in fusion.operands] + fusion.shape.leaves()
    return Kernel(list(map(buffer_for, shapes)), len(fusion.operands), nests)
