"""Fills in an executable's machine code for a CPU."""

from jax_kiln.codegen.cpu import host, machine_code
from jax_kiln.codegen.cpu.kernels import emit_kernel
from jax_kiln.codegen.cpu.llvm import Unit
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.host_program import HostProgram
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.protos import Message


def add_object_code(executable: Message, unit: Unit, target: CpuTarget, dump: Dump) -> None:
    text, processor = (
        unit.text(),
        machine_code.Processor(target.triple, target.processor, target.features),
    )
    if dump:
        dump.text("code.ll", text)
        dump.text("code.s", machine_code.assembly(text, processor))
    executable.triple = target.triple
    executable.cpu_features[:] = target.features
    executable.objects.append(machine_code.object_code(text, processor))


def generate(
    executable: Message, program: HostProgram, kernels: KernelTable, target: CpuTarget, dump: Dump
) -> None:
    unit = Unit()
    entries = [
        emit_kernel(unit, f"k{n}_{kernels.name(n)}", kernel, target)
        for n, kernel in enumerate(kernels.kernels)
    ]
    host.emit_host_program(unit, program.steps, host.Cpu(entries))
    executable.scratch_bytes_per_thread = max(
        (e.scratch_bytes for each in entries for e in each), default=0
    )
    add_object_code(executable, unit, target, dump)
