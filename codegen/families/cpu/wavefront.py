"""Several steps of a stencil at once, on a CPU, so that its arrays pass through memory only once.

Each task takes a strip of rows. A front moves down the strip, with each step a few rows behind the
one before, and the rows between them are kept in rings that stay in cache. Rows at a strip's ends
are computed by both of its neighbours, so that no task waits for another.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.vectors import padded_row, tile_side
from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.substitution import (
    Placing,
    builder_of,
    move_accesses,
    moving,
    replace_axes,
    substitute,
)
from jax_kiln.codegen.kernel.values import terms, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.stencils import Part, SlidingWindow, StencilKernel, row_and_place
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_ROWS_FOR_EACH_REPEATED = 32  # With strips so tall, more than one for each thread costs nothing.


class Wavefront(NamedTuple):
    kernel: StencilKernel
    target: VectorTarget


@record
class WavefrontSchedule:
    steps: int
    rows: int
    """In a strip."""


class Ring(NamedTuple):
    """How a window is kept: `rows` rows of each step's version, and of `ages` earlier ones."""

    ages: int
    rows: int
    pitch: int
    margin: int
    """Before a row, so that the stores of its largest part are aligned."""

    def size(self, steps: int) -> int:
        return (self.ages + steps) * self.rows * self.pitch


def _ring_for(window: SlidingWindow, kernel: StencilKernel) -> Ring:
    dtype, ages = window.shape.dtype.part, (x.age for x in kernel.versions if x.window is window)
    stores = [
        (part, x.offset)
        for part in kernel.by_row.step
        for x in part.nest.stores
        if kernel.versions[~x.buffer].window is window
    ]
    if not stores:
        return Ring(max(ages), 1, window.row_size, 0)
    reads = (
        x.age * kernel.lag + part.lag + reach
        for part in (*kernel.by_row.step, *kernel.by_row.copies_out)
        for x, reach in part.reads
        if x.window is window
    )
    rows = max([window.lag, *reads]) - min(part.lag for part, _ in stores) + 1
    _, largest = max(stores, key=lambda each: volume(each[0].nest.grid))
    margin = -terms(largest)[1] % tile_side(dtype)
    return Ring(max(ages), rows, padded_row(window.row_size + margin, dtype.itemsize), margin)


def rings_of(kernel: StencilKernel) -> dict[SlidingWindow, Ring]:
    return {x.window: _ring_for(x.window, kernel) for x in kernel.versions}


def match(kernel: StencilKernel, target: Target) -> Wavefront | None:
    return Wavefront(kernel, target) if isinstance(target, VectorTarget) else None


def schedules(w: Wavefront) -> Iterator[WavefrontSchedule]:
    kernel, threads = w.kernel, w.target.threads
    tall_strips = kernel.rows // (_ROWS_FOR_EACH_REPEATED * kernel.lag * kernel.steps)
    strips = threads * min(max(tall_strips // threads, 1), threads)
    yield WavefrontSchedule(kernel.steps, ceil_div(kernel.rows, strips))


class _Strip:
    def __init__(self, w: Wavefront, schedule: WavefrontSchedule, p: ProgramBuilder) -> None:
        self.kernel, self.target, self.p = w.kernel, w.target, p
        b = self.b = builder_of(w.kernel.by_row.step[0].first)
        self.rings = rings_of(w.kernel)
        self.locals = {
            window: p.local(window.shape.dtype.part, ring.size(schedule.steps))
            for window, ring in self.rings.items()
        }
        self.halo = w.kernel.lag * schedule.steps
        self.task = b.new_axis(ceil_div(w.kernel.rows, schedule.rows))
        self.top = self.task * schedule.rows
        self.front = b.new_axis(schedule.rows + 2 * self.halo)

    def _placing(self, step: Value, row: Value) -> Placing:
        """`row` is a part's own, counted from the top of the halo."""

        def place(buffer: int, offset: Value) -> tuple[int, Value]:
            if buffer >= 0:
                return buffer, offset
            window, age = self.kernel.versions[~buffer]
            ring, (apart, offset) = self.rings[window], row_and_place(offset)
            slot = (step + (ring.ages - age)) * ring.rows + (row + apart) % ring.rows
            return self.locals[window], slot * ring.pitch + offset + ring.margin

        return place

    def whole(self, parts: Sequence[Part], step: Value) -> None:
        for part in parts:
            nest = move_accesses(part.nest, self._placing(step, self.b.index(0)))
            add_nest(self.p, simplify_axes(nest), self.target)

    def one_row(self, parts: Sequence[Part], step: Value) -> None:
        """A part starts as many rows down the halo as it lags, since those above are unknown."""
        b = self.b
        for part in parts:
            lag = step * self.kernel.lag + part.lag
            place = self._placing(step, row := self.front - lag)
            (first,), count = substitute([part.first], {}, rule=moving(place)), part.axis.extent
            position = (self.top + row - self.halo - first) % self.kernel.rows
            nest = move_accesses(part.nest, place)
            if count > 1:
                nest = replace_axes(nest, {part.axis: (b.cap(position, count - 1), ())})
            is_due = b.within(position, count) & b.within(row - lag, self.front.extent)
            with self.p.when(is_due):
                add_nest(self.p, simplify_axes(nest), self.target)


def build(w: Wavefront, schedule: WavefrontSchedule, p: ProgramBuilder) -> None:
    strip, kernel = _Strip(w, schedule, p), w.kernel
    b = strip.b
    start, step, end = b.index(0), b.new_axis(schedule.steps), b.index(schedule.steps)
    with p.parallel((strip.task,)):
        strip.whole(kernel.whole.copies_in, start)
        with p.loops((step,)):
            strip.whole(kernel.whole.step, step)
        with p.when(b.within(strip.task, 1)):
            strip.whole(kernel.whole.copies_out, end)
        stop = b.cap(-strip.top + kernel.rows, schedule.rows) + 2 * strip.halo
        with p.loops((strip.front,), stop=stop):
            strip.one_row(kernel.by_row.copies_in, start)
            with p.loops((step,)):
                strip.one_row(kernel.by_row.step, step)
            strip.one_row(kernel.by_row.copies_out, end)
