"""Fills in an executable's machine code for a CPU."""

from collections.abc import Callable

from jax_kiln.codegen.cost.timer import Effort
from jax_kiln.codegen.cpu import host
from jax_kiln.codegen.cpu.kernels import Entry, emit_kernel
from jax_kiln.codegen.cpu.llvm import Unit
from jax_kiln.codegen.cpu.objects import compiled_into
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.host_program import HostProgram, build_host_program, launched_fusions
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.hlo.ir import Module
from jax_kiln.protos import Message


def emit_unit(
    unit: Unit,
    module: Module,
    kernels: KernelTable,
    target: CpuTarget,
    after_each: Callable[[int], None] = lambda fusions_to_come: None,
) -> tuple[HostProgram, list[list[Entry]]]:
    """Each kernel is written as soon as it is lowered, so that LLVM can begin on it."""
    entries: list[list[Entry]] = []

    def catch_up(fusions_to_come: int) -> None:
        for n, kernel in enumerate(kernels.kernels[len(entries) :], start=len(entries)):
            name = f"k{n}_{kernels.name(n)}"
            entries.append(emit_kernel(unit, name, kernel, kernels.target_of(n, target)))
            after_each(fusions_to_come)

    fusions = launched_fusions(module)
    for done, fusion in enumerate(fusions, start=1):
        kernels.number(fusion)
        catch_up(len(fusions) - done)
    after_each(0)
    program = build_host_program(module, kernels)
    catch_up(0)  # Collectives bring kernels of their own.
    host.emit_host_program(unit, program.steps, host.Cpu(entries))
    return program, entries


def generate(
    executable: Message, module: Module, kernels: KernelTable, target: CpuTarget, dump: Dump
) -> tuple[HostProgram, list[Effort]]:
    with compiled_into(executable, target, dump) as objects:
        program, entries = emit_unit(objects.unit, module, kernels, target, objects.cut)
    scratch_bytes = (entry.scratch_bytes for kernel in entries for entry in kernel)
    executable.scratch_bytes_per_thread = max(scratch_bytes, default=0)
    return program, [
        Effort(sum(e.instructions for e in each), max([1, *(e.tasks for e in each)]))
        for each in entries
    ]
