"""Reports and profiles as text for a terminal."""

import os
import textwrap
from collections.abc import Iterable, Sequence

from jax_kiln.reports.data import Finding, Kernel, Line, LineTotal, ReportData
from jax_kiln.reports.profile import Function, LineTime, Profile, Program
from jax_kiln.support.progress import printable

STAGES = "tracing", "compiling", "running"

_MOST_KERNELS = 10
_MOST_LINES = 8
_MOST_PROFILED_LINES = 12
_MOST_FUNCTIONS = 8
_MOST_SHAPES = 4
_WIDTH = 100


def _scaled(number: float, step: int, units: list[str]) -> str:
    power = next((n for n in range(len(units)) if number < 999.5 * step**n), len(units) - 1)
    number /= step**power
    return f"{number:.3g} {units[power]}" if number < 999.5 else f"{number:.0f} {units[power]}"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else _scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"])


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def rate(per_second: float, unit: str) -> str:
    units = [f"{prefix}{unit}/s" for prefix in ("", "k", "M", "G", "T", "P")]
    return _scaled(per_second, 1000, units)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def count(number: float) -> str:
    return f"{number:,.1f}".removesuffix(".0")


def place(line: Line | None) -> str:
    return f"{os.path.basename(line.file)}:{line.number}" if line else "-"


def basis(report: ReportData) -> str:
    if report.is_calibrated:
        return "calibrated"
    if report.target.startswith("sm_"):
        return "unmeasured: from published specifications"
    return "not calibrated: run `kiln calibrate`"


def signature(kernel: Kernel) -> str:
    shapes = kernel.operand_shapes
    shown = [*shapes[:_MOST_SHAPES], *["..."] * (len(shapes) > _MOST_SHAPES)]
    return f"{kernel.ops[0]}({', '.join(shown)}) -> {kernel.shape}"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides, widths, strict=True) for row in rows)
    return ["  ".join(f"{x:{side}{width}}" for x, side, width in row).rstrip() for row in cells]


def _lines(totals: Sequence[LineTotal], whole: float) -> list[str]:
    def row(x: LineTotal, prefix: str) -> list[str]:
        share = percent(x.seconds / (whole or 1))
        return [prefix + place(x.line), share, duration(x.seconds), _cut(x.line.text, 60)]

    rows = [["your line", "share", "time", ""]]
    for each in totals[:_MOST_LINES]:
        rows += [row(each, ""), *(row(inner, "  in ") for inner in each.inside[:2])]
    return ["", *_aligned(rows, "<>><")] if totals else []


def _kernels(kernels: Sequence[Kernel], whole: float) -> list[str]:
    rows = ["kernel source runs share measured predicted bound roofline".split()]
    rows[0].append("why it is not fused onwards")
    notes: list[list[str]] = [[]]
    for x in kernels[:_MOST_KERNELS]:
        times = map(duration, (x.measured_seconds, x.predicted_seconds))
        where = [x.name, place(next(iter(x.lines), None)), count(x.runs)]
        limits = [x.bound, percent(x.roofline_share), x.why_not_fused]
        rows.append([*where, percent(x.seconds / (whole or 1)), *times, *limits])
        notes.append([f"    {_cut(each, 2 * _WIDTH)}" for each in [signature(x), *x.schedules[:1]]])
    pairs = zip(_aligned(rows, "<<>>>><><"), notes, strict=True)
    lines = ["", *(line for row, own in pairs for line in [row, *own])]
    if rest := kernels[_MOST_KERNELS:]:
        lines.append(f"and {len(rest)} more, which take {duration(sum(x.seconds for x in rest))}")
    return lines


def _findings(findings: Iterable[Finding]) -> list[str]:
    indents = {"initial_indent": "* ", "subsequent_indent": "  ", "break_on_hyphens": False}
    wrap = textwrap.TextWrapper(_WIDTH, **indents).wrap  # type: ignore[arg-type]
    lines = [line for x in findings for line in wrap(printable(f"{x.text} {x.advice}"))]
    return ["", "Worth trying:", *lines] if lines else []


def to_table(report: ReportData) -> str:
    whole = sum(each.seconds for each in report.kernels)
    measured, predicted = duration(report.measured_seconds), duration(report.predicted_seconds)
    title = f"{report.name} on {report.target}: measured {measured}, predicted {predicted}"
    lines = [f"{title} ({basis(report)})", *_lines(report.lines, whole)]
    lines += [*_kernels(report.kernels, whole), ""]
    if report.live_bytes:
        step, peak = max(report.live_bytes, key=lambda pair: pair[1])
        lines.append(f"Memory peaks at {size(peak)}, in {step}.")
    if report.serial_share is not None:
        lines.append(serial_share(report))
    return "\n".join(map(printable, lines + _findings(report.findings)))


def serial_share(report: ReportData) -> str:
    return (
        f"With 32 threads, {percent(report.serial_share)} of the time would be on one (predicted)."
    )


def stages(x: Function | Program | LineTime | Profile) -> list[str]:
    """Its tracing, compiling and running."""
    return [duration(each or None) for each in (x.trace_seconds, x.compile_seconds, x.run_seconds)]


def _profiled_lines(profile: Profile) -> list[str]:
    rows = [["your line", "share", *STAGES, ""]]
    for x in profile.lines[:_MOST_PROFILED_LINES]:
        share = percent(profile.share(x.seconds))
        rows.append([place(x.line), share, *stages(x), _cut(x.line.text, 50)])
        for y in x.inside[:2]:
            times = percent(profile.share(y.seconds)), "", "", duration(y.seconds)
            rows.append([f"  in {place(y.line)}", *times, _cut(y.line.text, 50)])
    return ["", *_aligned(rows, "<>>>><")] if profile.lines else []


def profile_table(profile: Profile) -> str:
    title = f"kiln profile: {duration(profile.seconds)} in all"
    if not profile.functions:
        return f"{title}\nNo program was compiled for kiln in this process."
    title += ", with {} tracing, {} compiling and {} running".format(*stages(profile))
    rows = [["function", "first called at", "calls", "compiles", *STAGES]]
    for x in profile.functions[:_MOST_FUNCTIONS]:
        counts = count(x.calls), count(len(x.programs))
        rows.append([_cut(x.name, 40), place(x.line), *counts, *stages(x)])
    lines = [title, *_profiled_lines(profile), "", *_aligned(rows, "<<>>>>>")]
    if rest := profile.functions[_MOST_FUNCTIONS:]:
        lines.append(f"and {len(rest)} more, which take {duration(sum(x.seconds for x in rest))}")
    return "\n".join(map(printable, lines + _findings(profile.findings)))
