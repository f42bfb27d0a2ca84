"""A report as one page."""

from collections.abc import Sequence
from html import escape

from jax_kiln.reports import charts, markup, table
from jax_kiln.reports.data import Kernel, Line, ReportData
from jax_kiln.reports.markup import card, numbers, source
from jax_kiln.reports.table import count, duration, percent, rate, size

_MOST_CODE_LINES = 1500
_MOST_OPEN_GRAPH_BYTES = 30_000
_FIRST_KERNELS = 25
_MOST_LINES = 12


def _listing(title: str, text: str) -> str:
    shown = escape("\n".join(text.splitlines()[:_MOST_CODE_LINES]))
    return f"<details><summary>{title}</summary><pre>{shown}</pre></details>" if text else ""


def _with_library(line: Line) -> str:
    return source(line) + (f" in {source(line.library)}" if line.library else "")


def _details(kernel: Kernel) -> str:
    seconds, shapes = kernel.seconds or 1, ", ".join(kernel.operand_shapes) or "nothing"
    paragraphs = [
        f"Makes <code>{escape(kernel.shape)}</code> from <code>{escape(shapes)}</code> "
        f"with {escape(', '.join(kernel.ops))}.",
        f"Runs at {rate(kernel.flops / seconds, 'FLOP')} "
        f"and {rate(kernel.bytes_accessed / seconds, 'B')}, "
        f"in {kernel.tasks:,} task{'s' * (kernel.tasks != 1)}.",
        f"Not fused onwards, because {escape(kernel.why_not_fused)}.",
        *(f"Scheduled as <code>{escape(each)}</code>" for each in dict.fromkeys(kernel.schedules)),
        *map(_with_library, kernel.lines[:_MOST_LINES]),
    ]
    listings = _listing("Loop program", kernel.loop_program), _listing("Code", kernel.code)
    return "".join(f"<p>{each}</p>" for each in paragraphs) + "".join(listings)


def _kernel(kernel: Kernel, slowest: float) -> str:
    line = next(iter(kernel.lines), None)
    return (
        f'<details class="kernel {kernel.bound}"><summary class="row">'
        f"<code>{escape(kernel.name)}</code><span>{source(line)}<br>"
        f'<code class="faint">{escape(table.signature(kernel))}</code></span>'
        f"{numbers(count(kernel.runs))}{markup.bar(kernel.seconds / slowest)}"
        f"{numbers(duration(kernel.measured_seconds), duration(kernel.predicted_seconds))}"
        f'<span><span class="tag">{kernel.bound}</span></span>'
        f"{numbers(percent(kernel.roofline_share))}"
        f'</summary><div id="{escape(kernel.name)}">{_details(kernel)}</div></details>'
    )


def kernel_rows(kernels: Sequence[Kernel]) -> str:
    slowest = max((each.seconds for each in kernels), default=0) or 1
    rows = [_kernel(each, slowest) for each in kernels]
    listed = markup.folded(rows, [each.seconds for each in kernels], _FIRST_KERNELS)
    return (
        f'<div class="row faint"><span>kernel</span><span>source</span>{numbers("runs")}'
        f"<span>time</span>{numbers('measured', 'predicted')}<span>bound by</span>"
        f"{numbers('roofline')}</div>{listed}"
    )


def _figures(report: ReportData) -> str:
    seconds = report.measured_seconds or report.predicted_seconds or 1
    named = {
        "measured": duration(report.measured_seconds),
        "predicted": duration(report.predicted_seconds),
        "arithmetic": rate(sum(each.flops for each in report.kernels) / seconds, "FLOP"),
        "peak memory": size(max((nbytes for _, nbytes in report.live_bytes), default=0)),
        "kernels": count(len(report.kernels)),
    }
    return markup.figures(named)


def to_page(report: ReportData) -> str:
    buffers = (
        f'<div class="row buffer"><code>{escape(x.name)}</code><span>{source(x.line)}</span>'
        f"<code>{escape(x.shape)}</code>{numbers(size(x.nbytes))}</div>"
        for x in report.buffers_at_peak
    )
    graphs = (
        f"<details{' open' * (len(svg) < _MOST_OPEN_GRAPH_BYTES)}>"
        f"<summary>{escape(name)}</summary>{svg}</details>"
        for name, svg in report.graphs
    )
    serial = "" if report.serial_share is None else table.serial_share(report)
    basis = markup.prose(table.basis(report))
    plots = card("Roofline", charts.roofline(report)) + card("Live memory", charts.memory(report))
    parts = [
        f'<p class="faint">On {escape(report.target)}. The model is {basis}. {serial}</p>',
        _figures(report),
        markup.lines(report.lines, sum(each.seconds for each in report.kernels)),
        card("Kernels", kernel_rows(report.kernels)),
        f'<div class="beside">{plots}</div>',
        card("The largest buffers at the peak", "".join(buffers)),
        card("The fused program", "".join(graphs)),
        markup.findings(report.findings),
    ]
    return markup.page("explains", report.name, parts)


def for_notebook(report: ReportData) -> str:
    """In a frame, so that its styles and the notebook's leave each other alone."""
    style = "width:100%;height:760px;border:0"
    return f'<iframe sandbox srcdoc="{escape(to_page(report))}" style="{style}"></iframe>'
