"""Forward substitution on a CPU: a task solves for one chunk of columns, in its own cache.

It finds a few rows at a time (left-looking). A microkernel sums what the rows above take from them,
and substitution in the block on the diagonal finishes them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import (
    Elimination,
    Load,
    only,
    results_of,
    stride,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import If, Matmul
from jax_kiln.codegen.schedule.tasks import items_per_task
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.maths.floats import fma
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_MOST_ROWS = 8
_FLOPS_PER_TASK = 200_000


class Systems(NamedTuple):
    nest: Nest
    fold: Elimination
    chunks: Index
    """The axes of the batch, and of each matrix's chunks of columns."""
    target: VectorTarget


@record
class SolveSchedule:
    rows: int
    vectors: int
    chunks_per_task: int


def match(nest: Nest, target: Target) -> Systems | None:
    """The microkernel reads the triangle where it is, so that must be in memory."""
    for fold in only(Elimination, nest.values):
        if "solve" not in fold.method or not isinstance(target, VectorTarget):
            continue
        (i, j, k), lower = fold.axes, fold.args[1]
        if not isinstance(lower, Load) or lower.mask or j.extent % target.lanes_of(lower.dtype):
            continue
        if stride(lower.offset, i) and stride(lower.offset, k):
            return Systems(nest, fold, tuple(x for x in nest.grid if x not in fold.axes), target)
    return None


def schedules(s: Systems) -> Iterator[SolveSchedule]:
    (i, j, _), count = s.fold.axes, volume(s.chunks)
    vectors = j.extent // s.target.lanes_of(s.fold.args[0].dtype)
    fewest = ceil_div(_FLOPS_PER_TASK, i.extent**2 * j.extent)
    rows = min(s.target.tile_rows(vectors, "highest"), _MOST_ROWS, i.extent)
    yield SolveSchedule(rows, vectors, items_per_task(count, fewest))


class _Chunk:
    def __init__(
        self, s: Systems, schedule: SolveSchedule, lower: Value, p: ProgramBuilder
    ) -> None:
        self.s, self.schedule, self.p, self.b = s, schedule, p, builder_of(s.fold)
        self._lower, self.dtype = lower, lower.dtype
        self.size, self.width, _ = (x.extent for x in s.fold.axes)
        self.given, self.solved = (p.local(self.dtype, self.size * self.width) for _ in range(2))
        self._taken = p.local(self.dtype, schedule.rows * self.width)

    def lower(self, row: Value, column: Value) -> Value:
        i, _, k = self.s.fold.axes
        return substitute([self._lower], {i: row, k: column})[0]

    def at(self, buffer: int, row: Value | int, column: Value) -> Load:
        load = self.b.load(buffer, self.dtype, column + row * self.width)
        assert isinstance(load, Load)
        return load

    def assign(self, grid: Index, *pairs: tuple[Load, Value]) -> None:
        stores = [Store(place.buffer, place.offset, (x,)) for place, x in pairs]
        add_nest(self.p, Nest(grid, stores), self.s.target)

    def _sum_rows_above(self, top: Value) -> None:
        b, rows, vectors = self.b, self.schedule.rows, self.schedule.vectors
        row, column, k = map(b.new_axis, (rows, self.width, self.size))
        above = self.size - 1 - k  # A product can leave out only its first steps.
        result, never = self.at(self._taken, row, column), b.constant(False, PRED)
        x, y = self.lower(top + row, above), self.at(self.solved, above, column)
        skipped = self.size - top
        product = Matmul(
            result, x, y, (row,), column, (k,), never, skipped, "highest", rows, vectors
        )
        self.p.add(If(top.to(S32) > 0, [product], []))

    def _substitute(self, top: Value) -> None:
        column, found = self.b.new_axis(self.width), list[Value]()
        for row in range(self.schedule.rows):
            x = self.at(self.given, top + row, column) - self.at(self._taken, row, column)
            for above, each in enumerate(found):
                x = fma(-self.lower(top + row, top + above), each, x)
            is_unit = self.s.fold.method == "solve-unit"
            found.append(x if is_unit else x / self.lower(top + row, top + row))
        places = (self.at(self.solved, top + row, column) for row in range(len(found)))
        self.assign((column,), *zip(places, found, strict=True))

    def solve(self) -> None:
        b, rows = self.b, self.schedule.rows
        place, block = b.new_axis(rows * self.width), b.new_axis(ceil_div(self.size, rows))
        self.assign((place,), (self.at(self._taken, 0, place), b.constant(0, self.dtype)))
        top = b.cap(block * rows, self.size - rows)  # The last block finds some rows again.
        with self.p.loops((block,)):
            self._sum_rows_above(top)
            self._substitute(top)


def build(s: Systems, schedule: SolveSchedule, p: ProgramBuilder) -> None:
    (i, j, _), b = s.fold.axes, builder_of(s.fold)
    count, size = volume(s.chunks), schedule.chunks_per_task
    task, turn = b.new_axis(ceil_div(count, size)), b.new_axis(size)
    place = unflatten_index(b.cap(task * size + turn, count - 1), [x.extent for x in s.chunks])
    positions = dict(zip(s.chunks, place, strict=True))
    given, lower = substitute(s.fold.args, positions)
    (result,) = results_of(s.fold, s.nest.values)
    chunk = _Chunk(s, schedule, lower, p)
    using = substitute_nest(s.nest, positions | {result: chunk.at(chunk.solved, i, j)})
    with p.parallel((task,)), p.loops((turn,), stop=b.cap(count - task * size, size)):
        chunk.assign((i, j), (chunk.at(chunk.given, i, j), given))
        chunk.solve()
        add_nest(p, Nest((i, j), using.stores), s.target)
