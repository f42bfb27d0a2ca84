"""A report as text for a terminal."""

import os

from jax_kiln.reports.report import Kernel, Line, Report

_MOST_ROWS = 15
_HEADER = "kernel source share measured predicted bound roofline".split()
_HEADER.append("why it is not fused onwards")
_ALIGNMENTS = "<<>>><><"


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


def place(line: Line | None) -> str:
    return f"{os.path.basename(line.file)}:{line.number}" if line else "-"


def basis(report: Report) -> str:
    if report.is_calibrated:
        return "calibrated"
    if report.target.startswith("sm_"):
        return "unmeasured: from published specifications"
    return "not calibrated: run `kiln calibrate`"


def _cells(kernel: Kernel, total: float) -> list[str]:
    times = map(duration, (kernel.measured_seconds, kernel.predicted_seconds))
    source = place(kernel.lines[0] if kernel.lines else None)
    share = percent(kernel.seconds / total if total else None)
    roofline = percent(kernel.roofline_share)
    return [kernel.name, source, share, *times, kernel.bound, roofline, kernel.why_not_fused]


def to_table(report: Report) -> str:
    total = sum(each.seconds for each in report.kernels)
    rows = [_HEADER, *(_cells(each, total) for each in report.kernels[:_MOST_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    measured, predicted = duration(report.measured_seconds), duration(report.predicted_seconds)
    title = f"{report.name} on {report.target}: measured {measured}, predicted {predicted}"
    lines = [f"{title} ({basis(report)})", ""]
    for row in rows:
        cells = zip(row, _ALIGNMENTS, widths, strict=True)
        lines.append("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
    if rest := report.kernels[_MOST_ROWS:]:
        seconds = sum(each.seconds for each in rest)
        lines.append(f"and {len(rest)} more, which take {duration(seconds)}")
    if report.live_bytes:
        step, peak = max(report.live_bytes, key=lambda pair: pair[1])
        lines += ["", f"Memory peaks at {size(peak)}, in {step}."]
    # A name from the program must not be able to send the terminal commands.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
