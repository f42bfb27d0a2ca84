"""Lowers, plans and translates one fusion, in this process or in a worker."""

from typing import Any, NamedTuple

from jax_kiln.codegen.cpu.effort import is_worth_optimising
from jax_kiln.codegen.cpu.statements import Entry, translate
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.families.planning import Way
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.llvm.sources import Source, Sources
from jax_kiln.codegen.llvm.templates import kernel_name
from jax_kiln.hlo.ir import Instruction
from jax_kiln.support.records import record
from jax_kiln.support.store import Store

STAGE = __name__
"""Of a team that writes kernels."""

_workers_routines = Store()


class Written(NamedTuple):
    summary: bytes
    """A `KernelSummary`."""
    entries: list[Entry]
    source: Source
    is_optimised: bool


@record
class KernelJob:
    kernels: KernelTable
    sources: Sources
    target: CpuTarget
    number: int
    spare_instructions: float
    """How many the kernel may run and still not be worth optimising."""
    name: str = ""
    """By default it is named after its key in the store."""

    @property
    def fusion(self) -> Instruction:
        return self.kernels.fusions[self.number]

    def __call__(self) -> Written:
        kernels, summary = self.kernels, self.kernels.summary(self.number)
        is_optimised = is_worth_optimising(summary, self.spare_instructions)
        name = self.name or kernel_name(kernels.key(self.fusion, is_optimised))
        entries = translate(self.sources.unit, name, kernels.programs(self.number), self.target)
        kernels.forget_programs(self.number)
        return Written(summary.SerializeToString(), entries, self.sources.cut(), is_optimised)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the fusion without the program around it."""
        kernels, fusion = self.kernels, self.fusion
        way = kernels.way(fusion)
        alone = fusion.clone(fusion.called[0].parameters)
        return _job_for, (alone, self.target, kernels.verifies, way, self.spare_instructions)


def _job_for(
    fusion: Instruction,
    target: CpuTarget,
    verifies: bool,
    way: Way,
    spare_instructions: float,
) -> KernelJob:
    kernels = KernelTable(target, verifies)
    kernels.tuned = {kernels.digest(fusion): way}
    sources = Sources(target.digest, _workers_routines)
    return KernelJob(kernels, sources, target, kernels.number(fusion), spare_instructions)
