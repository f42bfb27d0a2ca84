"""Fills in an executable's machine code for a CPU."""

from jax_kiln.codegen.cost.timer import Effort
from jax_kiln.codegen.cpu import host, machine_code
from jax_kiln.codegen.cpu.kernels import Entry, emit_kernel
from jax_kiln.codegen.cpu.llvm import Function, Unit
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.host_program import HostProgram
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.protos import Message
from jax_kiln.support import workers

_LINES_PER_OBJECT = 500  # About 50 ms of LLVM's time, against 3 ms for each further object.


def _in_objects(unit: Unit) -> list[list[Function]]:
    """Parts that can compile side by side. They do not depend on how many cores there are."""
    parts: list[list[Function]] = []
    room = 0
    for function in sorted(unit.functions.values(), key=lambda each: -len(each.entry.lines)):
        if room <= 0:
            parts.append([])
            room = _LINES_PER_OBJECT
        parts[-1].append(function)
        room -= len(function.entry.lines)
    return parts


def add_object_code(executable: Message, unit: Unit, target: CpuTarget, dump: Dump) -> None:
    processor = machine_code.Processor(target.triple, target.processor, target.features)
    if dump.wants("code"):
        text = unit.text(unit.functions.values())
        dump.code("code.ll", text)
        dump.code("code.s", machine_code.assembly(text, processor))
    executable.triple = target.triple
    executable.cpu_features[:] = target.features
    calls = [(unit.text(part), processor) for part in _in_objects(unit)]
    executable.objects.extend(workers.share_calls(machine_code.object_code, calls))


def emit_unit(
    program: HostProgram, kernels: KernelTable, target: CpuTarget
) -> tuple[Unit, list[list[Entry]]]:
    unit = Unit()
    entries = [
        emit_kernel(unit, f"k{n}_{kernels.name(n)}", kernel, kernels.target_of(n, target))
        for n, kernel in enumerate(kernels.kernels)
    ]
    host.emit_host_program(unit, program.steps, host.Cpu(entries))
    return unit, entries


def generate(
    executable: Message, program: HostProgram, kernels: KernelTable, target: CpuTarget, dump: Dump
) -> list[Effort]:
    unit, entries = emit_unit(program, kernels, target)
    executable.scratch_bytes_per_thread = max(
        (e.scratch_bytes for each in entries for e in each), default=0
    )
    add_object_code(executable, unit, target, dump)
    return [
        Effort(sum(e.instructions for e in each), max([1, *(e.tasks for e in each)]))
        for each in entries
    ]
