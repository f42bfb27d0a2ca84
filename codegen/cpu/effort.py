"""Finds the kernels whose speed cannot matter. LLVM compiles those without optimising.

That takes under half as long. The choice follows from the program alone, never from the store.
"""

import collections
import math

from jax_kiln.codegen.analysis.loop_state import runs_of
from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.hlo.ir import Module
from jax_kiln.protos import Message

_SECONDS_LOST = 1.5e-9  # By each instruction, since its operands go through the stack.
_SHARE_OF_ONE, _SHARE_OF_ALL = 0.003, 0.03  # Of the program's time.
_UNNOTICED_SECONDS = 0.1e-6  # Beside what a call from JAX takes.


def _runs_of_kernels(module: Module, kernels: KernelTable) -> dict[bytes, float]:
    """At most, in one run of the program."""
    launches = collections.defaultdict[bytes, float](float)
    for computation, runs in runs_of(module).items():
        for x in (x for x in computation.instructions if x.opcode == "fusion"):
            launches[kernels.digest(x)] += runs
    return launches


class Effort:
    def __init__(self, module: Module, kernels: KernelTable) -> None:
        self._kernels, self._runs = kernels, _runs_of_kernels(module, kernels)
        count, seconds = max(len(self._runs), 1), 0.0
        if count > 1:  # A kernel is never a small share of itself.
            timer = Timer(kernels.target, takes_longest_branch=False, identify=kernels.digest)
            seconds = timer.total(module.entry)
        share = min(_SHARE_OF_ONE, _SHARE_OF_ALL / count)
        self._allowance = share * seconds + _UNNOTICED_SECONDS / count

    def spare_instructions(self, number: int) -> float:
        """The most that a kernel may run without being optimised."""
        runs = self._runs.get(self._kernels.digest(self._kernels.fusions[number]), math.inf)
        return self._allowance / (runs * _SECONDS_LOST)


def is_worth_optimising(summary: Message, spare_instructions: float) -> bool:
    return bool(not summary.is_counted or max(summary.instructions, 1) > spare_instructions)
