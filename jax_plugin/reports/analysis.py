"""Works out a report from a compilation, and from its measured times if it ran."""

import collections
import linecache
import os
from collections.abc import Mapping
from typing import NamedTuple

from jax_kiln.codegen.compiler import Compilation
from jax_kiln.codegen.cost.counts import count_step
from jax_kiln.codegen.cost.model import memory_seconds, work_seconds
from jax_kiln.codegen.cpu import kernels as cpu_kernels
from jax_kiln.codegen.cpu import machine_code
from jax_kiln.codegen.cpu.llvm import Unit
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.dataflow import Array
from jax_kiln.codegen.gpu import kernels as gpu_kernels
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.hlo.formats import graph
from jax_kiln.hlo.formats.proto_writer import to_proto
from jax_kiln.hlo.ir import Computation, Instruction, Source
from jax_kiln.hlo.ops.collectives import transfer_kind
from jax_kiln.protos import Message
from jax_kiln.reports.report import Buffer, Kernel, Line, Report
from jax_kiln.reports.table import duration
from jax_kiln.runtime.native_calls import CData

_KERNELS_WITH_CODE = 40
_MOST_BUFFERS = 12
_UNREMARKABLE = ("parameter", "constant", "tuple", "get-tuple-element", "broadcast", "reshape")


class Measured(NamedTuple):
    program: CData
    seconds: float
    step_seconds: Mapping[int, float]
    """By a step's first binding."""
    step_runs: Mapping[int, int]


def _line(source: Source) -> Line | None:
    """A program from a file can name any path, so only Python source is quoted."""
    if not source.file:
        return None
    is_source = (
        source.file.startswith("<")
        or source.file.endswith(".py")
        or not os.path.exists(source.file)
    )
    return Line(
        source.file,
        source.line,
        linecache.getline(source.file, source.line).strip() if is_source else "",
    )


class _Analysis:
    def __init__(self, compiled: Compilation, measured: Measured | None) -> None:
        self.compiled, self.target, self.measured = compiled, compiled.timer.target, measured
        written: dict[Instruction, Message] = {}
        to_proto(compiled.module, written)
        self.names: dict[Instruction, str] = {x: proto.name for x, proto in written.items()}
        self.names |= {x: f"argument {n}" for n, x in enumerate(compiled.module.entry.parameters)}
        self.bindings = collections.defaultdict(list)
        for binding, (x, _) in compiled.module.steps.items():
            self.bindings[x].append(binding)
        self.trips: dict[Computation, int] = {compiled.module.entry: 1}
        for computation in reversed(compiled.module.host_computations()):
            for x in computation.instructions:
                self.trips |= dict.fromkeys(
                    x.called, self.trips[computation] * x.attrs.get("trips", 1)
                )

    def kernel(self, x: Instruction, computation: Computation) -> Kernel:
        runs, measured, timer = float(self.trips[computation]), None, self.compiled.timer
        if self.measured:
            first = self.bindings[x][0]
            runs = self.measured.step_runs.get(first, 0) / max(
                self.compiled.module.steps[first][1], 1
            )
            measured = sum(self.measured.step_seconds.get(n, 0) for n in self.bindings[x])
        members = x.called[0].instructions if x.opcode == "fusion" else [x]
        members = sorted(members, key=lambda each: -work_seconds(self.target, each))
        members = [each for each in members if each.opcode not in _UNREMARKABLE] or members
        bound, share, counts = "transfer" if transfer_kind(x) else "call", None, count_step(x)
        if x.opcode == "fusion":
            limits = timer.limits(x)
            bound = max(limits._fields, key=limits._asdict().__getitem__)
            threads = self.target.threads
            streaming = memory_seconds(self.target, counts.bytes_accessed / threads)
            ceiling = max(counts.flops / self.peak_flops, streaming)
            if not any(map(self.target.is_tiled, members)):
                ceiling = max(limits.compute, limits.memory)
            share = min(runs * ceiling / measured, 1) if measured else None
        places = {each.source[1:]: _line(each.source) for each in members}
        return Kernel(
            name=self.names[x],
            shape=str(x.shape),
            ops=list(dict.fromkeys(each.attrs.get("target", each.opcode) for each in members)),
            lines=[line for line in places.values() if line],
            runs=runs,
            predicted_seconds=runs * timer(x),
            measured_seconds=measured,
            flops=runs * counts.flops,
            bytes_accessed=runs * counts.bytes_accessed,
            bound=bound,
            roofline_share=share,
            why_not_fused=x.attrs.get("reason") or _other_reason(x),
            code="",
        )

    @property
    def peak_flops(self) -> float:
        return self.target.matrix_flops_per_second * self.target.threads

    def code(self, x: Instruction) -> str:
        kernels = self.compiled.kernels
        number = kernels.number(x)
        name, kernel = kernels.name(number), kernels.kernels[number]
        target = kernels.target_of(number, self.target)
        if isinstance(target, GpuTarget):
            return gpu_kernels.emit_kernel(name, kernel, target)[0].source
        assert isinstance(target, CpuTarget)
        unit = Unit()
        processor = machine_code.Processor(target.triple, target.processor, target.features)
        cpu_kernels.emit_kernel(unit, name, kernel, target)
        return machine_code.assembly(unit.text(unit.functions.values()), processor)

    def memory(self) -> tuple[list[tuple[str, int]], list[Buffer]]:
        entry = self.compiled.module.entry
        frames = self.compiled.program.frames
        lifetimes, changes = frames[entry].lifetimes, [0] * (len(entry.instructions) + 2)
        spans: dict[Array, range] = {}
        for chain, last in lifetimes.last_use.items():
            is_given = chain.instruction.opcode in ("parameter", "constant")
            first = 0 if is_given else lifetimes.places[chain.instruction]
            is_donated = (
                chain.instruction.attrs.get("number") in self.compiled.module.aliases.values()
            )
            spans[chain] = range(
                first, (len(entry.instructions) if is_given and not is_donated else last) + 1
            )
            changes[spans[chain].start] += chain.shape.nbytes
            changes[spans[chain].stop] -= chain.shape.nbytes
        live, total = {}, 0
        for place, x in enumerate(entry.instructions):
            total += changes[place]
            if x in self.bindings or x.opcode in ("while", "conditional"):
                live[place] = total + max(
                    (frames[c].size.device for c in x.called if c in frames), default=0
                )
        peak = max(live, key=live.__getitem__, default=0)
        buffers = [
            Buffer(
                self.names[x.instruction], str(x.shape), x.shape.nbytes, _line(x.instruction.source)
            )
            for x, span in spans.items()
            if peak in span
        ]
        buffers.sort(key=lambda each: -each.nbytes)
        return [(self.names[entry.instructions[n]], nbytes) for n, nbytes in live.items()], buffers[
            :_MOST_BUFFERS
        ]

    def graphs(self, kernels: dict[Instruction, Kernel]) -> list[tuple[str, str]]:
        slowest = max((each.seconds for each in kernels.values()), default=0) or 1

        def node(x: Instruction) -> graph.Node | None:
            if kernel := kernels.get(x):
                detail = f"{duration(kernel.seconds)} {kernel.shape}"
                return graph.Node(kernel.name, detail, kernel.seconds / slowest, kernel.name)
            return (
                graph.Node(self.names[x], str(x.shape))
                if x.opcode in ("while", "conditional")
                else None
            )

        computations = self.compiled.module.host_computations()[::-1]
        callers = {
            c: self.names[x] for each in computations for x in each.instructions for c in x.called
        }
        return [
            (
                f"{each.name} of {callers[each]}" if each in callers else each.name,
                graph.to_svg(each, node),
            )
            for each in computations
            if any(map(node, each.instructions))
        ]


def _other_reason(x: Instruction) -> str:
    if x.opcode != "fusion":
        return "it is not a kernel"
    return (
        "it is a copy, for a layout or an update in place"
        if x.name == "copy_fusion"
        else "it must be in memory"
    )


def analyze(compiled: Compilation, measured: Measured | None) -> Report:
    analysis, module, target = _Analysis(compiled, measured), compiled.module, compiled.timer.target
    kernels = {
        x: analysis.kernel(x, computation)
        for computation in module.host_computations()
        for x in computation.instructions
        if x in analysis.bindings
    }
    slowest = sorted(kernels, key=lambda x: -kernels[x].seconds)
    for x in slowest[:_KERNELS_WITH_CODE]:
        kernels[x].code = analysis.code(x) if x.opcode == "fusion" else ""
    machine = (
        f"{target.processor}, {target.threads} threads"
        if isinstance(target, CpuTarget)
        else target.name
    )
    return Report(
        module.name,
        machine,
        target.measured.is_calibrated,
        sum(each.predicted_seconds for each in kernels.values()),
        measured.seconds if measured else None,
        analysis.peak_flops,
        target.bandwidths[-1][1] * target.threads,
        [kernels[x] for x in slowest],
        *analysis.memory(),
        analysis.graphs(kernels),
    )
