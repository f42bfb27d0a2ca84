"""Histograms on a GPU: atomic updates of few places, which would all wait for each other.

A block folds a chunk of them into bins of its own in shared memory, and then adds those on.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.kernel.atomics import atomic_update
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Fold, mask_of, only, terms, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.schedule.thread_blocks import BlockWriter, Side, stores_in_block
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.scalar import Opcode, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_TILE, _WARPS = 2048, 8
_MOST_BINS = 8192
_UPDATES_PER_BIN = 4  # In one chunk, or else its bins are not worth adding on.
_STEPS = 2, 4, 8, 16


class Bins(NamedTuple):
    task: Value
    step: Value
    within: Value
    update: Store
    """In terms of those three."""
    first: Value
    """The offset of the task's first bin."""
    size: int


@record
class BinSchedule:
    bins: int
    chunk: int


def _in_chunks(nest: Nest, steps: int) -> Bins:
    b = builder_of(nest.grid[0])
    task, step = b.new_axis(ceil_div(volume(nest.grid), steps * _TILE)), b.new_axis(steps)
    side = Side.of(nest.grid, task * steps + step, _TILE)
    (update,) = stores_in_block(nest, {}, side, pinned=(task, step, side.within))
    moving = mask_of((step, side.within))
    own = b.affine({x: c for x, c in terms(update.offset)[0].items() if x.free & moving}, 0)
    return Bins(
        task, step, side.within, update, update.offset - own + own.low, own.high - own.low + 1
    )


def match(nest: Nest, target: Target) -> Bins | None:
    if not isinstance(target, TileTarget) or not atomic_update(nest) or only(Fold, nest.values):
        return None
    if nest.stores[0].values[0].dtype.bits != 32:  # Shared memory has no wider atomics of its own.
        return None
    ways = (_in_chunks(nest, steps) for steps in _STEPS if steps * _TILE <= volume(nest.grid))
    fitting = (x for x in ways if x.size <= _MOST_BINS)
    return next((x for x in fitting if x.size * _UPDATES_PER_BIN <= x.step.extent * _TILE), None)


def schedules(bins: Bins) -> Iterator[BinSchedule]:
    yield BinSchedule(bins.size, bins.step.extent * _TILE)


def _identity(opcode: Opcode, dtype: DType) -> int:
    return {"min": dtype.highest, "max": dtype.lowest, "and": -1}.get(opcode, 0)


def build(bins: Bins, schedule: BinSchedule, p: ProgramBuilder) -> None:
    b, w, (buffer, offset, (new,), mask) = builder_of(bins.within), BlockWriter(p), bins.update
    update = atomic_update(Nest((), [bins.update], (bins.within,)))
    assert update
    own, number = p.shared(new.dtype, bins.size), b.new_axis(max(bins.size, 2))
    start, is_bin = new.like(_identity(update.opcode, new.dtype)), b.within(number, bins.size)

    def fold_into(buffer: int, at: Value, x: Value, mask: Value | None, axis: Value) -> None:
        old = b.load(buffer, x.dtype, at, mask, (axis,))
        w.store([Store(buffer, at, (b.apply(update.opcode, old, x),), mask)], axis, serial=(axis,))

    p.program.warps = _WARPS
    with p.parallel((bins.task,)):
        w.store(Store(own, number, (start,), is_bin).unless_known(), number)
        w.wait()
        with p.loops((bins.step,)):
            fold_into(own, offset - bins.first, update.operand, mask, bins.within)
        w.wait()
        total = b.load(own, new.dtype, number, is_bin)
        fold_into(buffer, bins.first + number, total, is_bin & total.ne(start), number)
