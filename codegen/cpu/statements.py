"""Translates a loop program into a function `void (ptr args, i64 task, ptr scratch)`."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln.codegen.cpu.fourier import emit_transform
from jax_kiln.codegen.cpu.matmul import emit_matmul
from jax_kiln.codegen.cpu.memory import Lanes, Memory
from jax_kiln.codegen.cpu.nests import NestEmitter
from jax_kiln.codegen.cpu.sort import emit_sort
from jax_kiln.codegen.host.buffers import padded
from jax_kiln.codegen.kernel.values import needs_wide_indices
from jax_kiln.codegen.llvm.writer import RARELY, Unit
from jax_kiln.codegen.loops.counting import shares_a_launch, task_count
from jax_kiln.codegen.loops.ir import (
    Compute,
    For,
    If,
    LoopProgram,
    Matmul,
    Parallel,
    Sort,
    Statement,
    Transform,
    While,
    walk,
)
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support import interrupts

_PARAMETERS = "ptr %args, i64 %task, ptr %scratch"
_MOST_VARIABLE_BYTES = 512


class Entry(NamedTuple):
    """A function to call once for each task, in any order and on any threads."""

    name: str
    tasks: int
    scratch_bytes: int
    flag: int | None
    """If it polls, which of its arguments points to the cancel flag."""


class _Translator:
    def __init__(self, unit: Unit, name: str, program: LoopProgram, target: VectorTarget) -> None:
        self.f = unit.function(name, "void", _PARAMETERS)
        self.program, self.target, self.scratch_bytes = program, target, 0
        sizes = {
            n: program.buffer(n).size for n in range(-len(program.locals), len(program.buffers))
        }
        index_type = "i64" if needs_wide_indices(program.values()) else "i32"
        self.e = NestEmitter(Memory(self.f, index_type, target.has_mask_registers), sizes)
        # A local was probably just written piece by piece, and loading it whole would stall.
        if target.has_two_register_permutes:
            self.e.tables = {number: each.dtype for number, each in enumerate(program.buffers)}
        calls = (Matmul, Sort, Transform)
        only_computes = not any(isinstance(each, calls) for each in walk(program.body))
        for number, local in enumerate(program.locals):
            is_variable = only_computes and local.nbytes <= _MOST_VARIABLE_BYTES
            self.f.has_variables |= is_variable
            self.e.buffers[~number] = (self.f.stack_slot if is_variable else self._scratch)(
                local.nbytes
            )

    def _scratch(self, nbytes: int) -> str:
        with self.f.within(self.f.entry):
            pointer = self.f.advance("%scratch", "i8", self.scratch_bytes)
        self.scratch_bytes += padded(nbytes)
        return pointer

    def _now(self, value: Value) -> str:
        """A scalar, from what memory holds at this point."""
        with self.f.fence():
            return str(self.e.value(value)[0])

    def _poll(self) -> None:
        f = self.f
        # Unlike an atomic load, a volatile one becomes part of the comparison.
        flag = f.emit(f"load volatile i32, ptr {self.e.buffer(len(self.program.buffers))}")
        with f.when(f.emit(f"icmp ne i32 {flag}, 0"), RARELY):
            f.do("ret void")
            f.start_block(f.label("never"))

    def _for(self, loop: For) -> None:
        start = self._now(loop.start) if loop.start else 0
        stop = self._now(loop.stop) if loop.stop else loop.axis.extent
        runs = self.f.emit(f"icmp slt i64 {start}, {stop}") if loop.start or loop.stop else None
        with (
            self.f.when(runs) if runs else contextlib.nullcontext(),
            self.f.loop(start, stop) as steps,
        ):
            self.e.bind(loop.axis, Lanes(steps.counter))
            self.body(loop.body)
            if loop.polls:
                self._poll()

    def _while(self, loop: While) -> None:
        f = self.f
        test, body, done = map(f.label, ("test", "body", "done"))
        f.do(f"br label %{test}")
        f.start_block(test)
        self.body(loop.test)
        f.do(f"br i1 {self._now(loop.condition)}, label %{body}, label %{done}")
        f.start_block(body)
        self.body(loop.body)
        if loop.polls:
            self._poll()
        f.do(f"br label %{test}")
        f.start_block(done)

    def _if(self, branch: If) -> None:
        f = self.f
        then, otherwise, done = map(f.label, ("then", "otherwise", "done"))
        f.do(f"br i1 {self._now(branch.condition)}, label %{then}, label %{otherwise}")
        for label, body in ((then, branch.body), (otherwise, branch.otherwise)):
            f.start_block(label)
            self.body(body)
            f.do(f"br label %{done}")
        f.start_block(done)

    def body(self, statements: Sequence[Statement]) -> None:
        e = self.e
        for statement in statements:
            interrupts.check()
            match statement:
                case Compute(nest=nest, tiling=tiling):
                    e.emit(nest, tiling)
                case Matmul():
                    with self.f.fence():
                        emit_matmul(e, statement, self.target)
                case Sort(order=order, keys=keys):
                    buffers = list(map(self.program.buffer, keys))
                    e.buffers[order] = emit_sort(e, statement, buffers, self._scratch, self.target)
                case Transform(roots=roots):
                    table = self.program.buffer(roots)
                    emit_transform(e, statement, table, self.target.lanes_of(table.dtype))
                case Parallel(axes=axes, body=body):
                    e.bind_point(axes, "%task")
                    self.body(body)
                case For():
                    self._for(statement)
                case While():
                    self._while(statement)
                case If():
                    self._if(statement)


def declare(unit: Unit, entries: Sequence[Entry]) -> None:
    """For a kernel that was compiled before."""
    for name, *_ in entries:
        unit.declare(name, "void", _PARAMETERS)


def shared_launch(unit: Unit, name: str, members: Sequence[tuple[Entry, int]]) -> Entry:
    """A function whose tasks are those of all `members`, each with the place of its arguments."""
    f, tasks = unit.function(name, "void", _PARAMETERS), 0
    for entry, first in members:
        task, args = f.emit(f"sub i64 %task, {tasks}"), f.advance("%args", "ptr", first)
        with f.when(f.emit(f"icmp ult i64 {task}, {entry.tasks}")):
            f.do(f"call void @{entry.name}(ptr {args}, i64 {task}, ptr %scratch)")
        tasks += entry.tasks
    f.do("ret void")
    return Entry(name, tasks, max(entry.scratch_bytes for entry, _ in members), None)


def translate(
    unit: Unit, name: str, programs: Sequence[LoopProgram], target: VectorTarget
) -> list[Entry]:
    """A function for each program of a kernel."""
    entries = []
    for n, program in enumerate(programs):
        own_name = f"{name}_{n}" if n else name
        translator = _Translator(unit, own_name, program, target)
        with translator.f.fence():
            translator.body(program.body)
        translator.f.do("ret void")
        flag = len(program.buffers) if program.polls else None
        entries.append(Entry(own_name, task_count(program), translator.scratch_bytes, flag))
    if shares_a_launch(programs):
        return [shared_launch(unit, f"{name}_all", [(entry, 0) for entry in entries])]
    return entries
