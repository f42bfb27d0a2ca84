"""What `kiln profile` finds, as plain data."""

from typing import NamedTuple

from jax_kiln.reports.data import Finding, Kernel, Line, LineTotal


class Program(NamedTuple):
    change: str
    """How its arguments differ from those of the same function's previous program."""
    calls: int
    run_seconds: float
    trace_seconds: float
    compile_seconds: float
    kernels: list[Kernel]
    """The slowest few, with the figures of one call."""


class Function(NamedTuple):
    name: str
    line: Line | None
    """Where it was first called."""
    programs: list[Program]
    """One for each time that it was compiled."""

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.programs)

    @property
    def run_seconds(self) -> float:
        return sum(each.run_seconds for each in self.programs)

    @property
    def trace_seconds(self) -> float:
        return sum(each.trace_seconds for each in self.programs)

    @property
    def compile_seconds(self) -> float:
        return sum(each.compile_seconds for each in self.programs)

    @property
    def seconds(self) -> float:
        return self.trace_seconds + self.compile_seconds + self.run_seconds


class LineTime(NamedTuple):
    line: Line
    trace_seconds: float
    compile_seconds: float
    run_seconds: float
    inside: list[LineTotal]
    """The parts of its running that libraries' lines take."""

    @property
    def seconds(self) -> float:
        return self.trace_seconds + self.compile_seconds + self.run_seconds


class Profile(NamedTuple):
    command: str
    machine: str
    seconds: float
    trace_seconds: float
    """With what was traced and never compiled."""
    compile_seconds: float
    functions: list[Function]
    """The costliest first, as are the lines."""
    lines: list[LineTime]
    findings: list[Finding]

    @property
    def run_seconds(self) -> float:
        return sum(each.run_seconds for each in self.functions)

    def share(self, seconds: float) -> float:
        """Of all tracing, compiling and running."""
        return seconds / (self.trace_seconds + self.compile_seconds + self.run_seconds or 1)
