"""What `explain` finds, as plain data."""

import dataclasses


@dataclasses.dataclass(unsafe_hash=True)
class Line:
    file: str
    number: int
    text: str
    library: "Line | None" = None
    """The line inside a library that did the work, if this one called into a library."""


@dataclasses.dataclass
class LineTotal:
    line: Line
    seconds: float
    """A kernel's time is divided between its lines by their predicted work."""
    inside: "list[LineTotal]" = dataclasses.field(default_factory=list)
    """The parts of that time that libraries' lines take."""


@dataclasses.dataclass
class Finding:
    kind: str
    text: str
    advice: str
    seconds: float
    nbytes: int
    """The time and the memory that are at stake."""
    line: Line | None


@dataclasses.dataclass
class Kernel:
    """A step of the program: a fusion, a custom call or a transfer. Figures cover all its runs."""

    name: str
    shape: str
    ops: list[str]
    """The one that does most of the work first. A custom call goes by its target."""
    lines: list[Line]
    """The user's, with the one that does most of the work first."""
    runs: float
    predicted_seconds: float
    measured_seconds: float | None
    flops: float
    bytes_accessed: float
    bound: str
    """One of compute, memory, overhead, transfer and call."""
    roofline_share: float | None
    why_not_fused: str
    code: str
    schedules: list[str] = dataclasses.field(default_factory=list)
    loop_program: str = ""
    operand_shapes: list[str] = dataclasses.field(default_factory=list)
    tasks: int = 1
    """How many threads, or blocks of a GPU's, can share one run."""

    @property
    def seconds(self) -> float:
        return self.predicted_seconds if self.measured_seconds is None else self.measured_seconds


@dataclasses.dataclass
class Buffer:
    name: str
    shape: str
    nbytes: int
    line: Line | None


@dataclasses.dataclass
class ReportData:
    name: str
    target: str
    is_calibrated: bool
    predicted_seconds: float
    measured_seconds: float | None
    peak_flops_per_second: float
    memory_bytes_per_second: float
    kernels: list[Kernel]
    """The slowest first."""
    live_bytes: list[tuple[str, int]]
    """At each step of the main computation."""
    buffers_at_peak: list[Buffer]
    graphs: list[tuple[str, str]]
    """A name and an SVG drawing for the main computation, and for each loop body and branch."""
    lines: list[LineTotal] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    serial_share: float | None = None
    """A prediction for a CPU with 32 threads: the share of the time in which only one works."""
