"""A profile as one page."""

from html import escape

from jax_kiln.reports import markup
from jax_kiln.reports.markup import numbers
from jax_kiln.reports.page import kernel_rows
from jax_kiln.reports.profile import Function, Profile
from jax_kiln.reports.table import count, duration

_FUNCTIONS_WITH_KERNELS = 30
_FIRST_FUNCTIONS = 12
_UNCHANGED = "No array changed its shape or type."


def _programs(function: Function) -> str:
    return "".join(
        f'<div class="row function inner"><span class="faint">compile {n + 1}</span>'
        f"<span>{markup.prose(x.change or _UNCHANGED) if n else ''}</span><span></span>"
        f"{numbers(count(x.calls), duration(x.run_seconds), '', duration(x.compile_seconds))}</div>"
        for n, x in enumerate(function.programs)
    )


def _function(x: Function, costliest: float, has_kernels: bool) -> str:
    hottest = max(x.programs, key=lambda each: each.run_seconds)
    details = _programs(x) if len(x.programs) > 1 else ""
    if has_kernels and hottest.kernels:
        details += '<p class="faint">One call of its costliest program:</p>'
        details += kernel_rows(hottest.kernels)
    kind = "compute" if x.run_seconds > x.compile_seconds else "call"
    return (
        f'<details class="kernel {kind}"><summary class="row function">'
        f"<code>{escape(x.name)}</code><span>{markup.source(x.line)}</span>"
        f"{markup.bar(x.seconds / costliest)}{numbers(count(x.calls), duration(x.run_seconds))}"
        f"{numbers(count(len(x.programs)), duration(x.compile_seconds))}"
        f"</summary><div>{details}</div></details>"
    )


def to_page(profile: Profile) -> str:
    functions = profile.functions
    costliest = max((each.seconds for each in functions), default=0) or 1
    header = (
        '<div class="row function faint"><span>function</span><span>first called at</span>'
        f"<span>time</span>{numbers('calls', 'run', 'compiles', 'compile')}</div>"
    )
    rows = [_function(x, costliest, n < _FUNCTIONS_WITH_KERNELS) for n, x in enumerate(functions)]
    listed = markup.folded(rows, [each.seconds for each in functions], _FIRST_FUNCTIONS)
    named = {
        "in all": duration(profile.seconds),
        "in programs": duration(profile.run_seconds),
        "tracing and compiling": duration(profile.compile_seconds),
        "programs": count(sum(len(each.programs) for each in functions)),
    }
    where = f"On {profile.machine or 'kiln'}." if functions else "No program was compiled for kiln."
    parts = [
        f'<p class="faint">{escape(where)}</p>',
        markup.figures(named),
        markup.card("Functions", header + listed if functions else ""),
        markup.lines(profile.lines, profile.run_seconds),
        markup.findings(profile.findings),
    ]
    return markup.page("profiles", profile.command, parts)
