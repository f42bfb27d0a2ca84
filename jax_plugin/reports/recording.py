"""Follows every program that a process compiles and runs."""

import collections
import dataclasses
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any

import jax

from jax_kiln.codegen.compiler import Compilation
from jax_kiln.hlo.formats.proto_shapes import read_shape
from jax_kiln.hlo.formats.reading import read_module
from jax_kiln.hlo.ir import NOWHERE, Source
from jax_kiln.pjrt_c_api_shim import entry_points
from jax_kiln.reports import findings
from jax_kiln.reports.analysis import describe_machine, line_totals
from jax_kiln.reports.data import Finding, Kernel, Line
from jax_kiln.reports.explaining import FRAME_LIMIT, recompiled
from jax_kiln.reports.outline import Outline, Outliner, Parameter, line_of
from jax_kiln.reports.profile import Function, LineTime, Profile, Program
from jax_kiln.reports.waiting import Wait, Waits
from jax_kiln.runtime.executables import Executable
from jax_kiln.runtime.loading.loader import LoadedProgram
from jax_kiln.runtime.loading.tallies import Measured, Tallies

_log = logging.getLogger("jax_kiln")

_CONTROL_FLOW = ("jit_scan", "jit_while", "jit_cond")
_LEAST_SHARE = 0.02  # Of the time in all programs: less is not worth a finding, or a recompile.
_LEAST_WASTED_SHARE = 0.1  # Of all the time that compiles and programs take.
_FEWEST_COMPILES = 3
_FEWEST_EAGER_PROGRAMS = 8
_FEWEST_EAGER_CALLS = 1000
_MOST_NAMED_CHANGES = 2
_MOST_KERNELS = 10
_NEVER_RAN = Measured(0, 0, {}, {})


@dataclasses.dataclass
class _Record:
    tallies: Tallies
    outline: Outline
    stored: Executable | None
    """Set if it came from a cache or a store. Its outline then has no steps."""
    site: Source
    wait: Wait
    measured: Measured = _NEVER_RAN

    @property
    def is_jaxs(self) -> bool:
        """Whether it is one of the functions that JAX compiles for an op outside `jit`."""
        name = self.outline.name.removeprefix("jit_").lstrip("_").replace("-", "_")
        is_random = self.outline.name.startswith("jit__") and hasattr(jax.random, name)
        is_known = hasattr(jax.numpy, name) or hasattr(jax.lax, name) or "threefry" in name
        return is_known or is_random or self.outline.name in (*_CONTROL_FLOW, "jit_stage")

    @property
    def function(self) -> tuple[str, Source]:
        """Equal for the programs of one Python function, as far as their names can tell."""
        is_anonymous = self.is_jaxs or "lambda" in self.outline.name
        return self.outline.name, self.site if is_anonymous else NOWHERE

    @property
    def run_seconds(self) -> float:
        return self.measured.calls * self.measured.seconds

    @property
    def seconds(self) -> float:
        return sum(self.wait) + self.run_seconds

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return [step.timed(self.measured) for step in self.outline.steps]

    def running(self) -> Iterator[tuple[Line, float]]:
        """What belongs to no kernel's line goes to the line that called it."""
        left = self.run_seconds
        for step, kernel in zip(self.outline.steps, self.kernels, strict=True):
            for line, share in step.line_shares.items():
                left -= (seconds := share * kernel.seconds * self.measured.calls)
                yield line, seconds
        if left > 0 and (site := line_of(self.site)):
            yield site, left


def _change(before: list[Parameter], after: list[Parameter]) -> str:
    old, new = ({x.name: x.shape for x in each} for each in (before, after))
    changes = [
        f"`{name}` went from {old.get(name, 'absent')} to {new.get(name, 'absent')}"
        for name in new | old
        if old.get(name) != new.get(name)
    ]
    others = len(changes) - _MOST_NAMED_CHANGES
    return " and ".join(changes[:_MOST_NAMED_CHANGES]) + f", among {len(changes)}" * (others > 0)


class Recorder:
    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._arrivals: list[tuple[LoadedProgram, Compilation | None, Tallies]] = []
        self._machine, self._lock = "", threading.Lock()
        jax.config.update(FRAME_LIMIT, -1)
        self._waits = Waits(self._record_arrivals)
        entry_points.watchers.append(self._arrive)

    def _arrive(self, loaded: LoadedProgram, compiled: Compilation | None) -> None:
        """Perhaps on a thread of jaxlib's, whose stack says nothing of the caller."""
        self._arrivals.append((loaded, compiled, Tallies(loaded)))

    def _outline(self, compiled: Compilation, site: Source, otherwise: Outline) -> Outline:
        self._machine = describe_machine(compiled)
        try:
            return Outliner(compiled, site).outline()
        except Exception:  # The user's program, which may have run for hours, goes on.
            _log.exception("kiln cannot profile the kernels of %s.", otherwise.name)
            return otherwise

    def _record_arrivals(self, site: Source, wait: Wait) -> None:
        """The wait was for the last. Any before it were loaded with no event."""
        with self._lock:
            while self._arrivals:
                loaded, compiled, tallies = self._arrivals.pop(0)
                executable = entry_points.executables[loaded]
                outline, stored = _signature_of(executable), None if compiled else executable
                outline = self._outline(compiled, site, outline) if compiled else outline
                own = Wait() if self._arrivals else wait
                self._records.append(_Record(tallies, outline, stored, site, own))

    def _groups(self) -> list[list[_Record]]:
        """The records of each function, with their times and all that is worth knowing of them."""
        for record in self._records:
            record.measured = record.tallies.take().fitted()
        least = _LEAST_SHARE * sum(each.run_seconds for each in self._records)
        groups = collections.defaultdict[Any, list[_Record]](list)
        for record in self._records:
            groups[record.function].append(record)
        for group in groups.values():
            hottest = _hottest(group) if sum(x.run_seconds for x in group) > least else None
            for x in group:
                if x.stored and (x is hottest or x.run_seconds > least):
                    x.outline = self._outline(recompiled(x.stored), x.site, x.outline)
                elif x.stored and group[1:]:
                    x.outline = _with_names(x.outline, x.stored)
        return list(groups.values())

    def finish(self, command: str, seconds: float) -> Profile:
        self._record_arrivals(NOWHERE, Wait())
        waits, groups = self._waits.by_site(), self._groups()
        functions = list(map(_function, groups))
        least = _LEAST_SHARE * sum(each.run_seconds for each in functions)
        least_wasted = _LEAST_WASTED_SHARE * sum(each.seconds for each in functions)
        found = _eager([x for x in self._records if x.is_jaxs], least_wasted)
        for function, group in zip(functions, groups, strict=True):
            found += _advice(function, group) if function.run_seconds > least else ()
            found += _recompiles(function, group[0].is_jaxs, least_wasted)
        functions.sort(key=lambda each: -each.seconds)
        waited = functools.reduce(Wait.plus, waits.values(), Wait())
        lines, found = _lines(groups, waits), findings.best(found)
        return Profile(command, self._machine, seconds, *waited, functions, lines, found)


def _hottest(group: list[_Record]) -> _Record:
    return max(group, key=lambda each: each.run_seconds)


def _running(group: list[_Record]) -> Iterator[tuple[Line, float]]:
    """A program whose kernels are unknown divides its time as the function's costliest does."""
    hottest = _hottest(group)
    for record in group:
        if record.outline.steps or not (hottest.outline.steps and hottest.run_seconds):
            yield from record.running()
        else:
            scale = record.run_seconds / hottest.run_seconds
            yield from ((line, scale * seconds) for line, seconds in hottest.running())


def _lines(groups: list[list[_Record]], waits: dict[Source, Wait]) -> list[LineTime]:
    totals = line_totals(pair for group in groups for pair in _running(group))
    lines = {x.line: LineTime(x.line, 0, 0, x.seconds, x.inside) for x in totals}
    for site, wait in waits.items():
        if line := line_of(site):
            running = lines.get(line, LineTime(line, 0, 0, 0, []))
            lines[line] = LineTime(line, *wait, running.run_seconds, running.inside)
    return sorted(lines.values(), key=lambda each: -each.seconds)


def _with_names(outline: Outline, stored: Executable) -> Outline:
    """Its parameters' names are in its source, which is quicker to read than to compile."""
    entry = read_module(stored.blueprint.code, stored.blueprint.form, with_callers=True).entry
    names = {n: x.source.op_name for n, x in enumerate(entry.parameters)}
    named = [x._replace(name=names.get(n) or x.name) for n, x in enumerate(outline.parameters)]
    return outline._replace(parameters=named)


def _signature_of(executable: Executable) -> Outline:
    shapes = (read_shape(each.shape) for each in executable.proto.parameters)
    parameters = [Parameter(f"argument {n}", shape, False) for n, shape in enumerate(shapes)]
    return Outline(executable.proto.name, 1, 0, parameters, [])


def _function(group: list[_Record]) -> Function:
    programs = [
        Program(
            _change(previous.outline.parameters, record.outline.parameters),
            record.measured.calls,
            record.run_seconds,
            *record.wait,
            sorted(record.kernels, key=lambda x: -x.seconds)[:_MOST_KERNELS],
        )
        for previous, record in zip([group[0], *group], group, strict=False)
    ]
    return Function(group[0].outline.name, line_of(group[0].site), programs)


def _advice(function: Function, group: list[_Record]) -> list[Finding]:
    """The costliest of its programs stands for them all."""
    hottest = _hottest(group)
    calls = round(function.run_seconds / hottest.measured.seconds)
    found = findings.in_program(hottest.outline, hottest.kernels, calls)
    may_donate = function.calls > 1 and not hottest.is_jaxs
    return [each for each in found if may_donate or each.kind != "donation"]


def _recompiles(function: Function, is_jaxs: bool, least_seconds: float) -> list[Finding]:
    _, *later = function.programs
    wasted = sum(each.trace_seconds + each.compile_seconds for each in later)
    changes = [each.change for each in later]
    if len(function.programs) < _FEWEST_COMPILES or wasted < least_seconds:
        return []
    if is_jaxs and not any(changes) and function.name not in _CONTROL_FLOW:
        return []  # The user has no function to define once, and hears of eager code instead.
    return [findings.recompiles(function.name, changes, wasted, function.line)]


def _eager(records: list[_Record], least_seconds: float) -> list[Finding]:
    """`records` are those of the ops outside `jit`."""
    calls, by_site = sum(x.measured.calls for x in records), dict[Source, float]()
    for record in records:
        by_site[record.site] = by_site.get(record.site, 0) + record.seconds
    are_many = len(records) >= _FEWEST_EAGER_PROGRAMS or calls >= _FEWEST_EAGER_CALLS
    if not are_many or (seconds := sum(by_site.values())) < least_seconds:
        return []
    line, waited = line_of(max(by_site, key=by_site.__getitem__)), sum(sum(x.wait) for x in records)
    return [findings.eager(calls, len(records), waited, seconds, line)]
