"""Draws computations as SVG, with data flowing downwards."""

import collections
import statistics
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from jax_kiln.hlo.ir import Computation, Instruction, Module

MOST_NODES = 400

_WIDTH, _HEIGHT, _ACROSS, _DOWN = 168, 40, 184, 68
_BOW = 170
_LONGEST_LABEL = 24

STYLE = """
.graph { overflow: auto; max-height: 80vh }
.graph text { font: 11px ui-monospace, monospace; fill: currentColor; text-anchor: middle }
.graph rect { fill: color-mix(in srgb, #e8590c calc(var(--heat, 0) * 75%), #8881); stroke: #8886 }
.graph path { fill: none; stroke: #8887 }
"""


class Node(NamedTuple):
    label: str
    detail: str
    heat: float = 0
    """From 0 to 1."""
    link: str = ""


def _rows(inputs: dict[Instruction, list[Instruction]]) -> list[list[Instruction]]:
    """Each node lies just above its first user, and near its users from left to right."""
    users = collections.defaultdict[Instruction, list[Instruction]](list)
    heights: dict[Instruction, int] = {}
    for x in reversed(inputs):
        heights[x] = 1 + max((heights[user] for user in users[x]), default=-1)
        for each in inputs[x]:
            users[each].append(x)
    rows: list[list[Instruction]] = [[] for _ in range(1 + max(heights.values(), default=0))]
    for x in inputs:
        rows[heights[x]].append(x)
    columns: dict[Instruction, float] = {}
    for row in rows:
        row.sort(key=lambda x: statistics.fmean([columns[user] for user in users[x]] or [0]))
        columns |= {x: n - len(row) / 2 for n, x in enumerate(row)}
    return rows[::-1]


def _cut(text: str) -> str:
    return escape(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…")


def _box(node: Node, x: float, y: float) -> str:
    box = (
        f'<g transform="translate({x:.0f} {y:.0f})" style="--heat:{node.heat:.2f}">'
        f"<title>{escape(node.label)}\n{escape(node.detail)}</title>"
        f'<rect x="{-_WIDTH / 2}" width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        f'<text y="16">{_cut(node.label)}</text>'
        f'<text y="31" opacity=".65">{_cut(node.detail)}</text></g>'
    )
    return f'<a href="#{escape(node.link)}">{box}</a>' if node.link else box


def to_svg(computation: Computation, describe: Callable[[Instruction], Node | None]) -> str:
    """Edges pass through the instructions that `describe` leaves out."""
    nodes = {x: node for x in computation.instructions if (node := describe(x))}
    if len(nodes) > MOST_NODES:
        return f"<p>With {len(nodes)} nodes, this graph is too large to draw.</p>"
    sources: dict[Instruction, Sequence[Instruction]] = {}
    inputs: dict[Instruction, list[Instruction]] = {}
    for x in computation.instructions:
        feeding = list(dict.fromkeys(source for each in x.operands for source in sources[each]))
        sources[x] = [x] if x in nodes else feeding
        inputs |= {x: feeding} if x in nodes else {}
    rows = _rows(inputs)
    width = _ACROSS * max(1, *map(len, rows))
    places = {
        x: (width / 2 + (n - (len(row) - 1) / 2) * _ACROSS, 2 + down * _DOWN)
        for down, row in enumerate(rows)
        for n, x in enumerate(row)
    }

    def edges() -> Iterator[str]:
        for user, (x2, y2) in places.items():
            for x1, y1 in (places[each] for each in inputs[user]):
                y1, bend = y1 + _HEIGHT, (_DOWN - _HEIGHT) * 0.8
                # A long edge bows out, or else it would hide behind the nodes between its ends.
                bow = _BOW * (y2 - y1 > _DOWN)
                yield f"M{x1:.0f} {y1:.0f}C{x1 + bow:.0f} {y1 + bend:.0f} "
                yield f"{x2 + bow:.0f} {y2 - bend:.0f} {x2:.0f} {y2:.0f}"

    boxes = "".join(_box(nodes[x], *place) for x, place in places.items())
    size = f'width="{width + _BOW // 2}" height="{len(rows) * _DOWN - 20}"'
    return f'<div class="graph"><svg {size}><path d="{"".join(edges())}"/>{boxes}</svg></div>'


def to_page(module: Module) -> str:
    anchors = {each: f"c{n}" for n, each in enumerate(module.computations())}

    def describe(x: Instruction) -> Node:
        link = anchors[x.called[-1]] if x.called else ""
        return Node(x.name or x.opcode, f"{x.shape} {x.source}", 0.3 * bool(x.called), link)

    sections = (
        f'<h2 id="{anchor}">{escape(each.name)}</h2>{to_svg(each, describe)}'
        for each, anchor in reversed(anchors.items())
    )
    title = escape(module.name)
    head = f'<!doctype html><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
    return f'{head}<body style="font-family:system-ui"><h1>{title}</h1>{"".join(sections)}'
