"""What a report needs to know of a compiled program, in a form that is cheap to keep."""

import collections
import dataclasses
import functools
import linecache
import os
from typing import NamedTuple

from jax_kiln.codegen.analysis.dataflow import array_of, is_copy, joined_in
from jax_kiln.codegen.compiler import Compilation
from jax_kiln.codegen.cost.counts import Counts, count_step
from jax_kiln.codegen.cost.model import memory_seconds, work_seconds
from jax_kiln.codegen.cost.repeats import repeats_in
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.families.shared import attention
from jax_kiln.codegen.families.shared.attention.work import visible_share
from jax_kiln.codegen.loops.counting import kernel_tasks
from jax_kiln.codegen.loops.lowering import loop_in, steps_in
from jax_kiln.hlo.dtypes import F64
from jax_kiln.hlo.formats.proto_writer import to_proto
from jax_kiln.hlo.ir import NOWHERE, Computation, Instruction, Source
from jax_kiln.hlo.ops.collectives import transfer_kind
from jax_kiln.hlo.ops.grids import grid_in
from jax_kiln.hlo.shape import Shape
from jax_kiln.protos import Message
from jax_kiln.reports.data import Kernel, Line
from jax_kiln.reports.live_memory import LiveMemory
from jax_kiln.runtime.calls import lapack
from jax_kiln.runtime.loading.tallies import Measured

_UNREMARKABLE = ("parameter", "constant", "tuple", "get-tuple-element", "broadcast", "reshape")
_LEAST_WORK_SECONDS = 1e-12  # So that a kernel that only moves data still belongs to its lines.


class Step(NamedTuple):
    kernel: Kernel
    """With the figures of one run."""
    trips: int
    """How often it runs in a call, if that is known, and a loop of unknown length counts once."""
    bindings: list[int]
    parts: int
    """How many launches or exchanges make one run."""
    fastest_seconds: float | None
    line_shares: dict[Line, float]
    is_in_loop: bool
    copy_cause: str
    """Empty unless it is a copy."""
    copied_parameter: int | None
    is_f64: bool
    widening: Line | None
    """Where it turns an array of narrower floats into f64."""

    def timed(self, measured: Measured | None) -> Kernel:
        """With the figures of one call of the program."""
        runs, seconds, share, one = float(self.trips), None, None, self.kernel
        if measured:
            runs = sum(measured.step_runs.get(n, 0) for n in self.bindings) / max(self.parts, 1)
            seconds = sum(measured.step_seconds.get(n, 0) for n in self.bindings)
        if seconds and self.fastest_seconds is not None:
            share = min(runs * self.fastest_seconds / seconds, 1)
        return dataclasses.replace(
            one,
            runs=runs,
            predicted_seconds=runs * one.predicted_seconds,
            measured_seconds=seconds,
            flops=runs * one.flops,
            bytes_accessed=runs * one.bytes_accessed,
            roofline_share=share,
        )


class Parameter(NamedTuple):
    name: str
    """As the user would write it, such as `params['w']`."""
    shape: Shape
    is_worth_donating: bool
    """Whether a result that is made from it could take over its memory, and does not."""


class Outline(NamedTuple):
    name: str
    threads: int
    peak_bytes: int
    parameters: list[Parameter]
    steps: list[Step]


@functools.lru_cache(1 << 14)
def _quoted(file: str, number: int, library: Line | None = None) -> Line:
    """A program from a file can name any path, so only Python source is quoted."""
    is_source = file.startswith("<") or file.endswith(".py") or not os.path.exists(file)
    text = linecache.getline(file, number) if is_source else ""
    return Line(file, number, text.strip(), library)


def line_of(source: Source) -> Line | None:
    if not source.file:
        return None
    innermost = _quoted(source.file, source.line)
    return _quoted(*source.caller, innermost) if source.caller else innermost


class _Scope(NamedTuple):
    """Of the entry computation, or a body of its control flow."""

    trips: int
    is_in_loop: bool
    source: Source


class _Cost(NamedTuple):
    counts: Counts
    predicted_seconds: float
    bound: str
    fastest_seconds: float | None
    """The time that its bound allows."""


class Outliner:
    """`site` is the user's line that called the program, for what has no line of its own."""

    def __init__(self, compiled: Compilation, site: Source = NOWHERE) -> None:
        self.compiled, self.target, module = compiled, compiled.timer.target, compiled.module
        self.peak_flops = self.target.matrix_flops_per_second * self.target.threads
        self.memory = LiveMemory(compiled)
        written: dict[Instruction, Message] = {}
        to_proto(module, written)
        self.names: dict[Instruction, str] = {x: proto.name for x, proto in written.items()}
        self.names |= {x: f"argument {n}" for n, x in enumerate(module.entry.parameters)}
        self._bindings = collections.defaultdict(list)
        for binding, (x, _) in module.steps.items():
            self._bindings[x].append(binding)
        scopes: dict[Computation, _Scope] = {module.entry: _Scope(1, False, site)}
        self.steps: dict[Instruction, Step] = {}
        for computation in reversed(module.host_computations()):
            outer = scopes[computation]
            for x in computation.instructions:
                source = x.source.within(outer.source)
                trips, is_loop = outer.trips * x.attrs.get("trips", 1), x.opcode == "while"
                scopes |= dict.fromkeys(
                    x.called, _Scope(trips, outer.is_in_loop or is_loop, source)
                )
                if x in self._bindings:
                    self.steps[x] = self._step(x, outer._replace(source=source))

    def _work(self, x: Instruction) -> dict[Instruction, float]:
        """The seconds of each of a step's ops, the longest first."""
        if x.opcode not in ("fusion", "while"):
            return {x: 1}
        repeats = repeats_in(x.called[-1]) if x.opcode == "while" or grid_in(x) else {}
        members = list(repeats) or [
            y for part in joined_in(x) or [x] for y in part.called[0].instructions
        ]
        if x.opcode == "fusion" and (loop := loop_in(x)):
            fusions = (step for step in steps_in(loop) if step.opcode == "fusion")
            members = [loop, *(each for step in fusions for each in step.called[0].instructions)]
        members = [each for each in members if each.opcode not in _UNREMARKABLE] or members
        seconds = {each: work_seconds(self.target, each) + _LEAST_WORK_SECONDS for each in members}
        work = ((each, own * repeats.get(each, 1)) for each, own in seconds.items())
        return dict(sorted(work, key=lambda pair: -pair[1]))

    def _unskipped(self, x: Instruction) -> float | None:
        """The share of a kernel's counted work that it does. None if only its data can tell."""
        nests = self.compiled.kernels.kernel(x).nests if x.name == "attention_fusion" else ()
        if not nests or not (a := attention.match(nests[0], self.target)):
            return 1
        share = visible_share(a, next(attention.schedules(a)))
        return 1 if share and "executed" in x.attrs else share  # A GPU's counts know already.

    def _cost(self, x: Instruction, is_product: bool) -> _Cost:
        counts, predicted = count_step(x), self.compiled.timer(x)
        if x.opcode == "while":
            return _Cost(counts, predicted, "compute", None)
        if x.opcode != "fusion":
            return _Cost(counts, predicted, "transfer" if transfer_kind(x) else "call", None)
        limits, share = self.compiled.timer.limits(x), self._unskipped(x)
        if share is not None and share < 1:
            limits = limits._replace(compute=share * limits.compute)
            counts, predicted = counts._replace(flops=share * counts.flops), limits.seconds
        bound = max(limits._fields, key=limits._asdict().__getitem__)
        if not is_product:
            return _Cost(counts, predicted, bound, max(limits.compute, limits.memory))
        streaming = memory_seconds(self.target, counts.bytes_accessed / self.target.threads)
        fastest = None if share is None else max(counts.flops / self.peak_flops, streaming)
        return _Cost(counts, predicted, bound, fastest)

    def _host_tasks(self, x: Instruction) -> int:
        """How many tasks share a loop's trips or a batch of LAPACK's calls, or else 0."""
        if x.opcode != "custom-call" or not isinstance(self.target, CpuTarget):
            return int(x.attrs.get("tasks", 0))
        arrays = [*(each.shape for each in x.operands), *x.shape.leaves()]
        plan = lapack.plan(x["target"], arrays, self.target.threads)
        return plan.tasks if plan else 0

    def _step(self, x: Instruction, scope: _Scope) -> Step:
        work, kernels = self._work(x), self.compiled.kernels
        shares, total = collections.defaultdict[Line, float](float), sum(work.values())
        for each, seconds in work.items():
            if line := line_of(each.source.within(scope.source)):
                shares[line] += seconds / total
        counts, predicted, bound, fastest = self._cost(x, any(map(self.target.is_tiled, work)))
        plans = kernels.plans(kernels.number(x)) if x.opcode == "fusion" else []
        kernel = Kernel(
            name=self.names[x],
            shape=str(x.shape),
            ops=list(dict.fromkeys(each.attrs.get("target", each.opcode) for each in work)),
            lines=list(shares),
            runs=1,
            predicted_seconds=predicted,
            measured_seconds=None,
            flops=counts.flops,
            bytes_accessed=counts.bytes_accessed,
            bound=bound,
            roofline_share=None,
            why_not_fused=x.attrs.get("reason") or _other_reason(x),
            code="",
            schedules=[text for each in plans for text in each.schedules],
            operand_shapes=[str(each.shape) for each in x.operands],
            tasks=self._host_tasks(x) or kernel_tasks([each.program for each in plans]),
        )
        copied = array_of(x.operands[0]).instruction if is_copy(x) else None
        is_argument = copied in self.compiled.module.entry.parameters
        widening = next(filter(_widens_to_f64, work), None)
        return Step(
            kernel,
            scope.trips,
            self._bindings[x],
            sum(self.compiled.module.steps[n][1] for n in self._bindings[x]),
            fastest,
            shares,
            scope.is_in_loop,
            x.attrs.get("cause", ""),
            copied["number"] if copied and is_argument else None,
            any(leaf.dtype is F64 for each in work for leaf in each.shape.leaves()),
            line_of(widening.source.within(scope.source)) if widening else None,
        )

    def outline(self) -> Outline:
        module, worth_donating = self.compiled.module, self.memory.worth_donating()
        parameters = [
            Parameter(x.source.op_name or self.names[x], x.shape, x in worth_donating)
            for x in module.entry.parameters
        ]
        threads = self.target.threads if isinstance(self.target, CpuTarget) else 1
        peak = max(self.memory.bytes_at.values(), default=0)
        return Outline(module.name, threads, peak, parameters, list(self.steps.values()))


def _widens_to_f64(x: Instruction) -> bool:
    is_to_f64 = x.opcode == "convert" and x.dtype is F64
    return is_to_f64 and x.operands[0].dtype.is_float and x.shape.size > 1


def _other_reason(x: Instruction) -> str:
    if x.opcode == "while":
        return "it is a loop whose trips are shared among the threads"
    if x.opcode != "fusion":
        return "it is not a kernel"
    if parts := joined_in(x):
        return f"it is {len(parts)} independent kernels in one launch"
    return f"it is a copy: {x['cause']}" if "cause" in x.attrs else "it must be in memory"
