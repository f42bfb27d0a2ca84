"""The manual's pictures."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def save(figure: Figure, path: Path) -> None:
    """With its words as text, and the same bytes for the same picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kiln"}):
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})


def speed_ups(ratios: Mapping[str, Mapping[str, float]], rival: str, path: Path) -> None:
    """A panel for each measure, with a bar for each workload, in the order of the first."""
    first = next(iter(ratios.values()))
    figure = Figure(figsize=(9, 1 + 0.14 * len(first)))
    names = sorted(first, key=first.__getitem__)
    for axes, measure in zip(figure.subplots(1, len(ratios), sharey=True), ratios, strict=True):
        values = [ratios[measure][name] for name in names]
        colours = ["#e8590c" if value >= 1 else "#495057" for value in values]
        bars = axes.barh(names, [value - 1 for value in values], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.2g}x" for value in values], padding=2, fontsize=8)
        axes.set(xscale="log", xlim=(0.05, 1000), ylim=(-1, len(names)), title=f"{measure} speed")
        axes.set_xticks([1, 10], [rival, "10x"])
        axes.tick_params(axis="y", labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    save(figure, path)
