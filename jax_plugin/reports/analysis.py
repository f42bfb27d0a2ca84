"""Works out a report from a compilation, and from its measured times if it ran."""

import collections
from collections.abc import Iterable

from jax_kiln.codegen.backend import backend_for
from jax_kiln.codegen.compiler import Compilation
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.loops.text import to_text
from jax_kiln.hlo.formats import graph
from jax_kiln.hlo.ir import NOWHERE, Instruction, Source
from jax_kiln.reports import findings
from jax_kiln.reports.data import Buffer, Kernel, Line, LineTotal
from jax_kiln.reports.outline import Outliner, line_of
from jax_kiln.reports.report import Report
from jax_kiln.reports.table import duration
from jax_kiln.runtime.loading.tallies import Measured
from jax_kiln.support import progress

_KERNELS_WITH_CODE = 40
_MOST_BUFFERS = 12
_MANY_THREADS = 32


def line_totals(times: Iterable[tuple[Line, float]]) -> list[LineTotal]:
    """The costliest first, each with the library lines that it spends its time in."""
    by_line = collections.defaultdict[Line, dict[Line | None, float]](dict)
    for line, seconds in times:
        inside = by_line[Line(line.file, line.number, line.text)]
        inside[line.library] = inside.get(line.library, 0) + seconds

    def ranked(totals: Iterable[LineTotal]) -> list[LineTotal]:
        return sorted((each for each in totals if each.seconds), key=lambda each: -each.seconds)

    return ranked(
        LineTotal(
            line, sum(inside.values()), ranked(LineTotal(x, t) for x, t in inside.items() if x)
        )
        for line, inside in by_line.items()
    )


def _serial_share(kernels: Iterable[Kernel], threads: int) -> float:
    """Kernels with several tasks are taken to speed up with each thread that has one."""
    serial = shared = 0.0
    for x in kernels:
        if x.tasks == 1:
            serial += x.seconds
        else:
            shared += x.seconds * min(x.tasks, threads) / min(x.tasks, _MANY_THREADS)
    return serial / ((serial + shared) or 1)


def _add_code(compiled: Compilation, x: Instruction, kernel: Kernel) -> None:
    kernels, target = compiled.kernels, compiled.timer.target
    number = kernels.number(x)
    kernel.loop_program = "".join(map(to_text, kernels.programs(number)))
    kernel.code = backend_for(target).listing(
        kernels.name(number), kernels.programs(number), target
    )


def _buffers(outliner: Outliner, site: Source) -> list[Buffer]:
    return [
        Buffer(outliner.names[x], str(shape), shape.nbytes, line_of(x.source.within(site)))
        for array in outliner.memory.arrays_at_peak()[:_MOST_BUFFERS]
        for x, shape in [(array.instruction, array.shape)]
    ]


def _graphs(outliner: Outliner, kernels: dict[Instruction, Kernel]) -> list[tuple[str, str]]:
    slowest = max((each.seconds for each in kernels.values()), default=0) or 1
    module, names = outliner.compiled.module, outliner.names

    def node(x: Instruction) -> graph.Node | None:
        if kernel := kernels.get(x):
            detail = f"{duration(kernel.seconds)} {kernel.shape}"
            return graph.Node(kernel.name, detail, kernel.seconds / slowest, kernel.name)
        is_control_flow = x.opcode in ("while", "conditional")
        return graph.Node(names[x], str(x.shape)) if is_control_flow else None

    titles = {module.entry: module.entry.name}
    for x in module.host_instructions():
        titles |= {callee: f"{callee.name} of {names[x]}" for callee in x.called}
    drawn = (x for x in module.host_computations()[::-1] if any(map(node, x.instructions)))
    return [(titles[each], graph.to_svg(each, node)) for each in drawn]


def analyze(compiled: Compilation, measured: Measured | None, site: Source = NOWHERE) -> Report:
    with progress.doing("writing the report"):
        outliner, target = Outliner(compiled, site), compiled.timer.target
        kernels = {x: step.timed(measured) for x, step in outliner.steps.items()}
        slowest = sorted(kernels, key=lambda x: -kernels[x].seconds)
        for x in slowest[:_KERNELS_WITH_CODE]:
            if x.opcode == "fusion":
                _add_code(compiled, x, kernels[x])
        times = (
            (line, share * kernels[x].seconds)
            for x, step in outliner.steps.items()
            for line, share in step.line_shares.items()
        )
        is_cpu = isinstance(target, CpuTarget)
        return Report(
            compiled.module.name,
            describe_machine(compiled),
            target.measured.is_calibrated,
            sum(each.predicted_seconds for each in kernels.values()),
            measured.seconds if measured else None,
            outliner.peak_flops,
            target.bandwidths[-1][1] * target.threads,
            [kernels[x] for x in slowest],
            [(outliner.names[x], nbytes) for x, nbytes in outliner.memory.bytes_at.items()],
            _buffers(outliner, site),
            _graphs(outliner, kernels),
            line_totals(times),
            findings.best(findings.in_program(outliner.outline(), list(kernels.values()))),
            _serial_share(kernels.values(), target.threads) if is_cpu else None,
        )


def describe_machine(compiled: Compilation) -> str:
    target = compiled.timer.target
    if isinstance(target, CpuTarget):
        return f"{target.processor}, {target.threads} threads"
    return target.name
