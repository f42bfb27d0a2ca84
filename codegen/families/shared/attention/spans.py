"""Finds which of a task's blocks the mask leaves anything of, and which it leaves whole."""

from jax_kiln.codegen.families.shared.attention.masks import Mask
from jax_kiln.codegen.families.shared.attention.task import BlockRange, Task
from jax_kiln.codegen.kernel.boxes import Interval, over_box
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.scalar import Value


def _by_corners(t: Task, mask: Mask) -> Interval | None:
    """Whether all of a block is visible, and whether any is. None for a mask that is data."""
    axes, zero = (t.row, t.column, *t.attention.positions[:-1]), t.builder.index(0)
    box = {axis: Interval(zero, zero + axis.high) for axis in axes if axis.free}
    return over_box(t.placed(mask.is_visible) & t.is_new, box)


def _enclosing(t: Task, condition: Value) -> BlockRange:
    """From the first block where `condition` holds to the last. If there is none, it is empty."""
    b, steps, span = t.builder, (t.step,), BlockRange(t.tile(S32), t.tile(S32))
    count, number = t.step.extent, t.step.to(S32)
    stop = b.total("max", condition.where(number + 1, 0), 0, steps)
    start = b.total("min", condition.where(number, count), count, steps)
    t.assign([(span.start, b.apply("min", start, stop)), (span.stop, stop)])
    return span


def _by_looking(t: Task, mask: Mask) -> BlockRange:
    b, count, rows = t.builder, t.step.extent, (t.row,)
    starts, stops = t.tile(S32, t.row), t.tile(S32, t.row)
    t.assign([(starts, starts.like(count)), (stops, stops.like(0))])
    with t.steps():
        sees, number = t.anywhere_in_block(mask.is_visible), t.step.to(S32)
        earliest, latest = b.apply("min", starts, number), b.apply("max", stops, number + 1)
        t.assign([(starts, sees.where(earliest, starts)), (stops, sees.where(latest, stops))])
    span = BlockRange(t.tile(S32), t.tile(S32))
    ends = b.total("min", starts, count, rows), b.total("max", stops, 0, rows)
    t.assign(zip(span, ends, strict=True))
    return span


def find_spans(t: Task, mask: Mask) -> tuple[BlockRange, BlockRange | None]:
    """The blocks that any row can see, and if it is known, a run of them that needs no mask."""
    if not (sight := _by_corners(t, mask)):
        return _by_looking(t, mask), None
    visible = _enclosing(t, sight.high)
    if not t.peels_clear_blocks:
        return visible, None
    clear = _enclosing(t, sight.low)
    count = t.builder.total("add", sight.low.to(S32), 0, (t.step,))
    is_one_run = count.eq(clear.stop - clear.start) & (count > 0)
    t.assign((end, is_one_run.where(end, visible.start)) for end in clear)
    return visible, clear
