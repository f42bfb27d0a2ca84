"""Fills in an executable's machine code for a CPU."""

import functools
from collections.abc import Sequence

from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.cpu import kernel_jobs
from jax_kiln.codegen.cpu.kernel_code import KernelCode, numbered_name
from jax_kiln.codegen.cpu.shared_loops import emit_shared_loop
from jax_kiln.codegen.cpu.statements import Entry, shared_launch, translate
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.host.concurrency import side_by_side
from jax_kiln.codegen.host.dependencies import known_touches
from jax_kiln.codegen.host.entry_point import check_cancelled, context_field, emit_host_program
from jax_kiln.codegen.host.program import HostProgram, build_host_program, launched_fusions
from jax_kiln.codegen.host.steps import Launch, Place, Touches
from jax_kiln.codegen.llvm import machine_code, objects
from jax_kiln.codegen.llvm.writer import Function, Unit
from jax_kiln.codegen.loops.ir import LoopProgram
from jax_kiln.codegen.loops.lowering import loop_in
from jax_kiln.hlo.ir import Module
from jax_kiln.protos import Message
from jax_kiln.support.teams import Team

_LEAST_SECONDS_BESIDE = 10e-6  # A shorter kernel is better off with its inputs in its own cache.
_FEWEST_BYTES_BESIDE = 8 << 10  # Below this, the model need not be asked.


class _Cpu:
    def __init__(
        self, entries: Sequence[Sequence[Entry]], kernels: KernelTable, bindings: Sequence[Place]
    ) -> None:
        self.entries, self.kernels, self.bindings = entries, kernels, bindings
        self._is_narrow = functools.cache(self._leaves_threads_idle)

    def _leaves_threads_idle(self, kernel: int) -> bool:
        entries, target = self.entries[kernel], self.kernels.target
        if len(entries) != 1 or 2 * entries[0].tasks > target.threads:
            return False
        fusion = self.kernels.fusions[kernel]
        if sum(x.shape.nbytes for x in fusion.operands) < _FEWEST_BYTES_BESIDE and not loop_in(
            fusion
        ):
            return False
        return Timer(target, work_of=self.kernels.work)(fusion) >= _LEAST_SECONDS_BESIDE

    def _touches(self, launch: Launch) -> Touches | None:
        count = self.kernels.summary(launch.kernel).buffer_count
        return known_touches(launch.touches, self.bindings[launch.first : launch.first + count])

    def launch(self, f: Function, launches: Sequence[Launch]) -> None:
        narrow = {n for n, each in enumerate(launches) if self._is_narrow(each.kernel)}
        touches = list(map(self._touches, launches)) if len(narrow) > 1 else [None] * len(launches)
        for numbers in side_by_side(touches, narrow):
            group = [
                (x, launches[n].first) for n in numbers for x in self.entries[launches[n].kernel]
            ]
            polling = [(entry.flag, first) for entry, first in group if entry.flag is not None]
            for flag, first in polling:
                slot = f.advance("%buffers", "ptr", first + flag)
                f.do(f"store ptr {context_field(f, 'cancelled')}, ptr {slot}")
            (self._together if len(numbers) > 1 else self._in_turn)(f, group)
            if polling:
                check_cancelled(f)

    def _in_turn(self, f: Function, group: Sequence[tuple[Entry, int]]) -> None:
        for (name, tasks, *_), first in group:
            args = f.advance("%buffers", "ptr", first)
            if tasks == 1:
                self._one_task(f, name, args)
            else:
                callee = context_field(f, "parallel_for")
                f.do(f"call void {callee}(ptr %context, ptr @{name}, ptr {args}, i64 {tasks})")

    def _together(self, f: Function, group: Sequence[tuple[Entry, int]]) -> None:
        """A profiler times each kernel alone."""
        joined = shared_launch(f.unit, f"together_{group[0][1]}", group)
        is_profiled = f.emit(f"icmp ne ptr {context_field(f, 'one_task')}, null")
        with f.when(is_profiled):
            self._in_turn(f, group)
        with f.when(f.emit(f"xor i1 {is_profiled}, 1")):
            self._in_turn(f, [(joined, 0)])

    @staticmethod
    def _one_task(f: Function, name: str, args: str) -> None:
        """The kernel ignores the last two arguments, which are for the profiler."""
        profiler, scratch = context_field(f, "one_task"), context_field(f, "scratch")
        with f.within(f.entry):
            is_direct = f.pure(f"icmp eq ptr {profiler}, null")
        callee = f.emit(f"select i1 {is_direct}, ptr @{name}, ptr {profiler}")
        f.do(f"call void {callee}(ptr {args}, i64 0, ptr {scratch}, ptr @{name}, ptr %context)")

    def readable(self, f: Function, pointer: str, nbytes: int) -> str:
        return pointer


def _emit_host(
    unit: Unit, program: HostProgram, entries: Sequence[Sequence[Entry]], kernels: KernelTable
) -> None:
    device = _Cpu(entries, kernels, program.bindings)
    emit_host_program(unit, program.steps, device, emit_shared_loop)


def emit_unit(unit: Unit, module: Module, kernels: KernelTable, target: CpuTarget) -> None:
    """Writes the whole program, without compiling it."""
    program = build_host_program(module, kernels)
    entries = [
        translate(unit, numbered_name(kernels, number), kernels.programs(number), target)
        for number in range(len(kernels.fusions))
    ]
    _emit_host(unit, program, entries, kernels)


def generate(
    executable: Message, module: Module, kernels: KernelTable, target: CpuTarget, dump: Dump
) -> HostProgram:
    for fusion in launched_fusions(module):
        kernels.number(fusion)
    with Team(kernel_jobs.STAGE, objects.STAGE) as team:
        code = KernelCode(module, kernels, target, team, is_dumped=bool(dump))
        code.write_new_kernels()
        program = build_host_program(module, kernels)
        code.write_new_kernels()  # Collectives bring kernels of their own.
        _emit_host(code.sources.unit, program, code.entries(), kernels)
        objects.dump_unit(code.sources.unit, target.for_llvm, dump)
        objects.put_into(executable, code.finish(), target.for_llvm)
    scratch_bytes = (entry.scratch_bytes for kernel in code.entries() for entry in kernel)
    executable.scratch_bytes_per_thread = program.private_bytes + max(scratch_bytes, default=0)
    return program


def listing(name: str, programs: Sequence[LoopProgram], target: CpuTarget) -> str:
    unit = Unit()
    translate(unit, name, programs, target)
    return machine_code.assembly(unit.text(unit.functions.values()), target.for_llvm)
