"""Gets each kernel's machine code: from the store, or else from a team."""

import functools

from jax_kiln import protos
from jax_kiln.codegen.cpu import kernel_jobs
from jax_kiln.codegen.cpu.effort import Effort, is_worth_optimising
from jax_kiln.codegen.cpu.kernel_jobs import KernelJob, Written
from jax_kiln.codegen.cpu.statements import Entry, declare
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.llvm import objects
from jax_kiln.codegen.llvm.objects import Object, Objects, Order
from jax_kiln.codegen.llvm.sources import Sources
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.protos import Message
from jax_kiln.support.teams import Team


def numbered_name(kernels: KernelTable, number: int) -> str:
    return f"k{number}_{kernels.name(number)}"


def _length(x: Instruction) -> int:
    return 1 + sum([_length(each) for callee in x.called for each in callee.instructions])


def _entry_of(stored: Message) -> Entry:
    flag = stored.flag if stored.HasField("flag") else None
    return Entry(stored.name, stored.tasks, stored.scratch_bytes, flag)


class KernelCode:
    """The host program is written into the unit of its `sources`, once all kernels have been."""

    def __init__(
        self, module: Module, kernels: KernelTable, target: CpuTarget, team: Team, is_dumped: bool
    ) -> None:
        self._kernels, self._target, self._team, self._is_dumped = kernels, target, team, is_dumped
        self._effort, self.sources = Effort(module, kernels), Sources(target.digest, kernels.store)
        self._objects = Objects(target.for_llvm, kernels.store, team)
        self._entries: dict[int, list[Entry]] = {}
        self._finished: dict[int, Object] = {}
        self._ordered: dict[int, tuple[Order, bytes]] = {}
        """With the kernel's key in the store."""

    def _job(self, number: int) -> KernelJob:
        name = numbered_name(self._kernels, number) if self._is_dumped else ""
        spare = self._effort.spare_instructions(number)
        return KernelJob(self._kernels, self.sources, self._target, number, spare, name)

    def _take_stored(self, job: KernelJob) -> bool:
        if not (summary := self._kernels.stored_summary(job.fusion)):
            return False
        is_optimised = is_worth_optimising(summary, job.spare_instructions)
        if stored := self._kernels.stored(job.fusion, is_optimised):
            self._finished[job.number] = Object(stored.object, stored.routines)
            self._add_entries(job.number, list(map(_entry_of, stored.functions)))
        return bool(stored)

    def _take_written(self, job: KernelJob, written: Written) -> None:
        order = self._objects.order(written.source, written.is_optimised)
        self._ordered[job.number] = order, self._kernels.key(job.fusion, written.is_optimised)
        self._kernels.learn(job.number, protos.KernelSummary.FromString(written.summary))
        self._add_entries(job.number, written.entries)

    def _add_entries(self, number: int, entries: list[Entry]) -> None:
        self._entries[number], unit = entries, self.sources.unit
        declare(unit, [each for each in entries if each.name not in unit.functions])

    def write_new_kernels(self) -> None:
        """The longest go first, so that LLVM can start on them. Those that a pass has lowered
        stay in this process, and so do all that a dump is to show."""
        jobs = map(self._job, range(len(self._entries), len(self._kernels.fusions)))
        missing, own = [job for job in jobs if not self._take_stored(job)], []
        if not self._is_dumped:
            missing.sort(key=lambda job: -_length(job.fusion))
        for job in missing:
            if self._is_dumped or self._kernels.is_lowered(job.fusion):
                own.append(job)
            else:
                self._team.add(kernel_jobs.STAGE, job, functools.partial(self._take_written, job))
        for job in own:
            self._take_written(job, job())
        self._team.finish(kernel_jobs.STAGE)

    def entries(self) -> list[list[Entry]]:
        return [self._entries[number] for number in range(len(self._entries))]

    def finish(self) -> list[Object]:
        """Each kernel's object, and then the host program's."""
        host = self._objects.order(self.sources.cut(), is_optimised=False)
        self._team.finish(objects.STAGE)
        for number, (order, key) in self._ordered.items():
            code, routines = self._finished[number] = self._objects.collect(order)
            stored = protos.StoredKernel(
                summary=self._kernels.summary(number),
                object=code,
                functions=[entry._asdict() for entry in self._entries[number]],
                routines=routines,
            )
            self._kernels.store.keep(key, stored.SerializeToString(deterministic=True), "kernel")
        return [
            *(self._finished[n] for n in range(len(self._finished))),
            self._objects.collect(host),
        ]
