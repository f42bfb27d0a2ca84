"""Fills in an executable's machine code for a CPU."""

from collections.abc import Callable

from jax_kiln.codegen.cost.timer import Effort
from jax_kiln.codegen.cpu import host
from jax_kiln.codegen.cpu.kernels import Entry, emit_kernel
from jax_kiln.codegen.cpu.llvm import Unit
from jax_kiln.codegen.cpu.objects import compiled_into
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.host_program import HostProgram
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.protos import Message


def emit_unit(
    unit: Unit,
    program: HostProgram,
    kernels: KernelTable,
    target: CpuTarget,
    after_each: Callable[[int], None] = lambda kernels_to_come: None,
) -> list[list[Entry]]:
    entries = []
    for n, kernel in enumerate(kernels.kernels):
        name = f"k{n}_{kernels.name(n)}"
        entries.append(emit_kernel(unit, name, kernel, kernels.target_of(n, target)))
        after_each(len(kernels.kernels) - len(entries))
    host.emit_host_program(unit, program.steps, host.Cpu(entries))
    return entries


def generate(
    executable: Message, program: HostProgram, kernels: KernelTable, target: CpuTarget, dump: Dump
) -> list[Effort]:
    with compiled_into(executable, target, dump) as objects:
        entries = emit_unit(objects.unit, program, kernels, target, objects.cut)
    executable.scratch_bytes_per_thread = max(
        (e.scratch_bytes for each in entries for e in each), default=0
    )
    return [
        Effort(sum(e.instructions for e in each), max([1, *(e.tasks for e in each)]))
        for each in entries
    ]
