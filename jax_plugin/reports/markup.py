"""The parts that both pages are made of. They have no scripts, and escape all the user's text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from jax_kiln.hlo.formats import graph
from jax_kiln.reports.data import Finding, Line, LineTotal
from jax_kiln.reports.table import duration, percent, place

_MOST_LINES = 15
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def source(line: Line | None) -> str:
    text, file = (escape(line.text), escape(line.file)) if line else ("", "")
    return f'<span class="faint" title="{file}">{escape(place(line))}</span> <code>{text}</code>'


def prose(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))


def numbers(*texts: str) -> str:
    return "".join(f'<span class="number">{text}</span>' for text in texts)


def bar(share: float) -> str:
    return f'<span><span class="bar" style="width:{share:.1%}"></span></span>'


def card(title: str, body: str) -> str:
    return f'<section class="card"><h2>{title}</h2>{body}</section>' if body else ""


def folded(rows: Sequence[str], seconds: Sequence[float], shown: int) -> str:
    """The first rows, and the rest behind a click."""
    title = f"{len(rows) - shown:,} more, which take {duration(sum(seconds[shown:]))}"
    rest = f"<details><summary>{title}</summary>{''.join(rows[shown:])}</details>"
    return "".join(rows[:shown]) + rest * (len(rows) > shown)


def figures(named: Mapping[str, str]) -> str:
    cards = (
        f'<div class="card"><b>{x}</b><span class="faint">{name}</span></div>'
        for name, x in named.items()
    )
    return f'<div class="beside figures">{"".join(cards)}</div>'


def lines(totals: Sequence[LineTotal], whole: float) -> str:
    def cells(x: LineTotal) -> str:
        times = numbers(duration(x.seconds), percent(x.seconds / (whole or 1)))
        return f"<span>{source(x.line)}</span>{bar(x.seconds / totals[0].seconds)}{times}"

    def row(x: LineTotal, is_open: bool) -> str:
        if not x.inside:
            return f'<div class="row line compute">{cells(x)}</div>'
        inside = (f'<div class="row line inner">{cells(y)}</div>' for y in x.inside[:_MOST_LINES])
        return (
            f'<details class="compute"{" open" * is_open}>'
            f'<summary class="row line opens">{cells(x)}</summary>{"".join(inside)}</details>'
        )

    return card("Your lines", "".join(row(x, x is totals[0]) for x in totals[:_MOST_LINES]))


def findings(found: Iterable[Finding]) -> str:
    items = (
        f'<div class="finding"><span class="tag compute">{x.kind}</span> {prose(x.text)}'
        f"<p><b>{prose(x.advice)}</b></p>{source(x.line) if x.line else ''}</div>"
        for x in found
    )
    return card("Worth trying", "".join(items))


def page(verb: str, subject: str, parts: Iterable[str]) -> str:
    style = (Path(__file__).parent / "page.css").read_text() + graph.STYLE
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>kiln {verb} {escape(subject)}</title><style>{style}</style>
<h1><span>kiln</span> {verb} {escape(subject)}</h1>
{body}
</html>"""
