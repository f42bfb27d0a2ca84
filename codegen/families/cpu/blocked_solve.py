"""Forward substitution on a CPU: a task solves for one chunk of columns, in its own cache.

It finds a few rows at a time (left-looking). A microkernel sums what the rows above take from them,
and substitution in the block on the diagonal finishes them.
"""

from collections.abc import Iterator

from jax_kiln.codegen.families.cpu.eliminations import Batch, Problem, each_problem
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import (
    Elimination,
    Load,
    only,
    stride,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import If, Matmul
from jax_kiln.codegen.schedule.tasks import items_per_task
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.maths.floats import fma
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_MOST_ROWS = 8
_FLOPS_PER_TASK = 200_000


@record
class SolveSchedule:
    rows: int
    vectors: int
    chunks_per_task: int


def match(nest: Nest, target: Target) -> Batch | None:
    """The microkernel reads the triangle where it is, so that must be in memory."""
    for fold in only(Elimination, nest.values):
        if "solve" not in fold.method or not isinstance(target, VectorTarget):
            continue
        (i, j, k), lower = fold.axes, fold.args[1]
        if not isinstance(lower, Load) or lower.mask or j.extent % target.lanes_of(lower.dtype):
            continue
        if stride(lower.offset, i) and stride(lower.offset, k):
            return Batch(nest, fold, target)
    return None


def schedules(s: Batch) -> Iterator[SolveSchedule]:
    (i, j, _), count = s.fold.axes, volume(s.axes)
    vectors = j.extent // s.target.lanes_of(s.fold.args[0].dtype)
    fewest = ceil_div(_FLOPS_PER_TASK, i.extent**2 * j.extent)
    rows = min(s.target.tile_rows(vectors, "highest"), _MOST_ROWS, i.extent)
    yield SolveSchedule(rows, vectors, items_per_task(count, fewest))


class _Chunk:
    def __init__(self, t: Problem, schedule: SolveSchedule) -> None:
        self.t, self.schedule, self.width = t, schedule, t.fold.axes[1].extent
        self.given, self.solved = (t.p.local(t.dtype, t.size * self.width) for _ in range(2))
        self._taken = t.p.local(t.dtype, schedule.rows * self.width)

    def at(self, buffer: int, row: Value | int, column: Value) -> Load:
        return self.t.load(buffer, column + row * self.width)

    def _sum_rows_above(self, top: Value) -> None:
        t, rows, vectors = self.t, self.schedule.rows, self.schedule.vectors
        row, column, k = map(t.b.new_axis, (rows, self.width, t.size))
        above = t.size - 1 - k  # A product can leave out only its first steps.
        result, never = self.at(self._taken, row, column), t.b.constant(False, PRED)
        x, y = t.lower(top + row, above), self.at(self.solved, above, column)
        skipped = t.size - top
        product = Matmul(
            result, x, y, (row,), column, (k,), never, skipped, "highest", rows, vectors
        )
        t.p.add(If(top.to(S32) > 0, [product], []))

    def _substitute(self, top: Value) -> None:
        t, column, found = self.t, self.t.b.new_axis(self.width), list[Value]()
        for row in range(self.schedule.rows):
            x = self.at(self.given, top + row, column) - self.at(self._taken, row, column)
            for above, each in enumerate(found):
                x = fma(-t.lower(top + row, top + above), each, x)
            found.append(x if "unit" in t.fold.method else x / t.lower(top + row, top + row))
        places = (self.at(self.solved, top + row, column) for row in range(len(found)))
        t.assign((column,), *zip(places, found, strict=True))

    def solve(self) -> None:
        t, b, rows = self.t, self.t.b, self.schedule.rows
        place, block = b.new_axis(rows * self.width), b.new_axis(ceil_div(t.size, rows))
        t.assign((place,), (self.at(self._taken, 0, place), b.constant(0, t.dtype)))
        top = b.cap(block * rows, t.size - rows)  # The last block finds some rows again.
        with t.p.loops((block,)):
            self._sum_rows_above(top)
            self._substitute(top)


def build(s: Batch, schedule: SolveSchedule, p: ProgramBuilder) -> None:
    with each_problem(s, schedule.chunks_per_task, p) as t:
        chunk, (i, j, _) = _Chunk(t, schedule), s.fold.axes
        t.assign((i, j), (chunk.at(chunk.given, i, j), t.given))
        chunk.solve()
        t.finish(chunk.at(chunk.solved, i, j))
