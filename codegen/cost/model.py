"""Times in seconds, from a roofline over the target's cache levels."""

import math

from jax_kiln.codegen.cost.counts import count_fusion
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops import OPS

_SORT_WORK = 200  # Per element. Sorting is scalar code, where one step costs a whole vector's time.


def compute_seconds(target: Target, operations: float) -> float:
    return operations / target.operations_per_second


def memory_seconds(target: Target, nbytes: float) -> float:
    """The time to stream `nbytes` through the smallest level that holds them."""
    return nbytes / next(rate for size, rate in target.bandwidths if nbytes <= size)


def fusion_seconds(target: Target, fusion: Instruction) -> float:
    compute = 0.0
    for each in fusion.called[0].instructions:
        op, size = OPS[each.opcode], each.shape.leaves()[0].size
        if target.is_tiled(each):
            compute += op.flops(each) / target.matrix_flops_per_second
        else:
            work = _SORT_WORK if each.opcode == "argsort" else op.work(each)
            compute += compute_seconds(target, max(work * size, op.flops(each)))
    memory = memory_seconds(target, count_fusion(fusion).bytes_accessed)
    return target.launch_seconds + max(compute, memory)


def module_seconds(target: Target, module: Module) -> float:
    """Infinite where there is no bound: a loop of unknown length, or a custom call."""
    totals: dict[Computation, float] = {}
    for computation in module.host_computations():
        total = 0.0
        for each in computation.instructions:
            if each.opcode == "fusion":
                total += fusion_seconds(target, each)
            elif each.opcode == "conditional":
                total += max(totals[branch] for branch in each.called)
            elif each.opcode == "while" and "trips" in each.attrs:
                total += each["trips"] * (totals[each.called[1]] + target.launch_seconds)
            elif each.opcode in ("while", "custom-call"):
                total = math.inf
        totals[computation] = total
    return totals[module.entry]
