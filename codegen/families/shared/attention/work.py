"""How much arithmetic an attention kernel does, which is not what its HLO says."""

import numpy as np

from jax_kiln.codegen.families.shared.attention.masks import find_mask
from jax_kiln.codegen.families.shared.attention.pattern import Attention, down_to_results
from jax_kiln.codegen.families.shared.attention.schedule import AttentionSchedule
from jax_kiln.codegen.kernel.boxes import Interval, over_box
from jax_kiln.codegen.kernel.values import Axis, Load, only, reachable, volume
from jax_kiln.codegen.loops.meanings import meaning
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

_MOST_SAMPLES = 64


def visible_share(a: Attention, schedule: AttentionSchedule) -> float | None:
    """The share of blocks that tasks visit, or None for a mask that depends on data.

    For some of the tasks, this does the test of each block that the kernel does.
    """
    if not (mask := find_mask(a)):
        return 1
    position = a.positions[-1]
    sizes = {a.row: schedule.rows, position: schedule.positions}
    blocks = {axis: Interval(axis, axis + (size - 1)) for axis, size in sizes.items()}
    if not (sight := over_box(mask.is_visible, blocks)):
        return None
    values = reachable([sight.high])
    if only(Load, values) or not set(only(Axis, values)) <= set(sizes):
        return None
    rows, positions = (
        np.minimum(np.arange(0, axis.extent, size), axis.extent - size)
        for axis, size in sizes.items()
    )
    rows = rows[:: ceil_div(len(rows), _MOST_SAMPLES)]
    known: dict[Value, Array] = {a.row: rows[:, None], position: positions}
    for x in (x for x in values if x not in known):
        known[x] = np.asarray(meaning(x, [known[arg] for arg in x.args]))
    seen = np.broadcast_to(known[sight.high], (len(rows), len(positions)))
    return float(1 - (seen.argmax(1) + seen[:, ::-1].argmax(1)).mean() / len(positions))


def product_flops(a: Attention, schedule: AttentionSchedule) -> float:
    """Each pass makes the scores that it needs again, and hidden blocks are skipped."""
    passes: dict[int, set[Value]] = {}
    for total in a.totals:
        number = total.stage if schedule.passes == "recomputing" else 0
        passes.setdefault(number, set()).update(down_to_results([total.summand]))
    depths = sum(
        x.depth.extent for needed in passes.values() for x in a.products if x.result in needed
    )
    widths = sum(volume(total.features) for total in a.totals if total.factor)
    share = visible_share(a, schedule) or 1
    return 2 * volume((*a.batch, a.row, *a.positions)) * (depths + widths) * share
