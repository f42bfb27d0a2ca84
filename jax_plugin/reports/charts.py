"""The page's two plots, as SVG."""

import math
from collections.abc import Callable, Iterable
from html import escape

from jax_kiln.reports.data import Kernel, ReportData
from jax_kiln.reports.table import duration, rate, size
from jax_kiln.support.integers import ceil_div

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 560, 270, 84, 14, 40
_RIGHT, _FLOOR = _WIDTH - 16, _HEIGHT - _BOTTOM

Scale = Callable[[float], float]


def _linear(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (end - start) * (value - low) / ((high - low) or 1)


def _decades(values: Iterable[float], start: float, end: float) -> tuple[Scale, list[float]]:
    logs = [math.log10(value) for value in values]
    low, high = math.floor(min(logs)), math.ceil(max(logs))
    scale = _linear(low, high, start, end)
    return lambda value: scale(math.log10(value)), [10.0**n for n in range(low, high + 1)]


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _frame(label: str, across: dict[float, str], up: dict[float, str], marks: str) -> str:
    lines = "".join(f"M{_LEFT} {y:.1f}H{_RIGHT}" for y in up)
    labels = [_text(_LEFT - 8, y + 4, "end", text) for y, text in up.items()]
    labels += [_text(x, _FLOOR + 16, "middle", text) for x, text in across.items()]
    labels.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", label))
    grid = f'<path class="grid" d="{lines}"/>{"".join(labels)}'
    attributes = f'class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}"'
    return f"<svg {attributes}>{grid}{marks}</svg>"


def _skips_by_data(x: Kernel) -> bool:
    """Such attention does an unknown part of the flops that are counted for it."""
    return x.name.startswith("attention") and bool(x.measured_seconds) and x.roofline_share is None


def roofline(report: ReportData) -> str:
    total = sum(each.seconds for each in report.kernels)
    visible = (x for x in report.kernels if x.seconds > total / 1000)
    kernels = [x for x in visible if x.flops and x.bytes_accessed and not _skips_by_data(x)]
    peak, bandwidth = report.peak_flops_per_second, report.memory_bytes_per_second
    points = [(x.flops / x.bytes_accessed, x.flops / x.seconds) for x in kernels]
    ridge = peak / bandwidth
    across, columns = _decades([ridge / 10, ridge * 3, *(x for x, _ in points)], _LEFT, _RIGHT)
    up, rows = _decades([peak, columns[0] * bandwidth, *(y for _, y in points)], _FLOOR, _TOP)
    roof = f"M{_LEFT} {up(columns[0] * bandwidth):.1f}L{across(ridge):.1f} {up(peak):.1f}H{_RIGHT}"
    label = _text(across(ridge) - 10, up(peak) - 2, "end", rate(peak, "FLOP"))
    marks = [f'<path class="roof" d="{roof}"/>', label]
    for kernel, (x, y) in zip(kernels, points, strict=True):
        marks.append(
            f'<a href="#{escape(kernel.name)}"><circle class="{kernel.bound}" cx="{across(x):.1f}" '
            f'cy="{up(y):.1f}" r="{3 + 15 * math.sqrt(kernel.seconds / total):.1f}">'
            f"<title>{escape(kernel.name)}: {duration(kernel.seconds)}, "
            f"{rate(y, 'FLOP')}</title></circle></a>"
        )
    ticks = {across(x): f"{x:g}" for x in columns}, {up(y): rate(y, "FLOP") for y in rows}
    return _frame("flops for each byte", *ticks, "".join(marks))


def memory(report: ReportData) -> str:
    sizes = [nbytes for _, nbytes in report.live_bytes] or [0]
    top = 2 ** math.ceil(math.log2(max(*sizes, 4)))
    across, up = _linear(0, len(sizes), _LEFT, _RIGHT), _linear(0, top, _FLOOR, _TOP)
    outline = "".join(f"V{up(nbytes):.1f}H{across(n + 1):.1f}" for n, nbytes in enumerate(sizes))
    peak = sizes.index(max(sizes))
    marks = [
        f'<path class="area" d="M{_LEFT} {_FLOOR}{outline}V{_FLOOR}Z"/>',
        f'<circle class="compute" cx="{across(peak + 0.5):.1f}" cy="{up(sizes[peak]):.1f}" r="4"/>',
    ]
    marks += [
        f'<rect x="{across(n):.1f}" y="{_TOP}" width="{across(1) - _LEFT:.1f}" '
        f'height="{_FLOOR - _TOP}"><title>{escape(name)}: {size(nbytes)}</title></rect>'
        for n, (name, nbytes) in enumerate(report.live_bytes[:2000])
    ]
    steps = {across(n + 0.5): str(n + 1) for n in range(0, len(sizes), ceil_div(len(sizes), 8))}
    quarters = {up(top * n / 4): size(top * n / 4) for n in range(5)}
    return _frame("step", steps, quarters, "".join(marks))
