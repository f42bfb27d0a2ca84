"""What `kiln profile` finds, as plain data."""

from typing import NamedTuple

from jax_kiln.reports.report import Finding, Kernel, Line, LineTotal


class Program(NamedTuple):
    change: str
    """How its arguments differ from those of the same function's previous program."""
    calls: int
    run_seconds: float
    compile_seconds: float
    """With JAX's tracing and lowering."""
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
    def compile_seconds(self) -> float:
        return sum(each.compile_seconds for each in self.programs)

    @property
    def seconds(self) -> float:
        return self.run_seconds + self.compile_seconds


class Profile(NamedTuple):
    command: str
    machine: str
    seconds: float
    functions: list[Function]
    """The costliest first."""
    lines: list[LineTotal]
    findings: list[Finding]

    @property
    def run_seconds(self) -> float:
        return sum(each.run_seconds for each in self.functions)

    @property
    def compile_seconds(self) -> float:
        return sum(each.compile_seconds for each in self.functions)
