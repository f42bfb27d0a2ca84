"""Forward substitution of single vectors on a CPU, where there are no right-hand sides for lanes.

It finds a block of rows at a time (left-looking). Square tiles sum what the rows above take from
them, with vectors along whichever side is contiguous. Scalar substitution finishes the block.
"""

from collections.abc import Iterator

from jax_kiln.codegen.families.cpu.eliminations import Batch, Problem, each_problem
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import (
    Elimination,
    Load,
    only,
    stride,
    varying,
    volume,
)
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.schedule.tasks import items_per_task
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.maths.floats import fma
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_SIDE = 8  # Of a tile. The block on the diagonal is written out, so its code grows with the square.
_FLOPS_PER_TASK = 20_000


@record
class SubstitutionSchedule:
    vectors_per_task: int


def match(nest: Nest, target: Target) -> Batch | None:
    for fold in only(Elimination, nest.values):
        if "substitute" in fold.method and isinstance(target, VectorTarget):
            return Batch(nest, fold, target)
    return None


def schedules(batch: Batch) -> Iterator[SubstitutionSchedule]:
    fewest = ceil_div(_FLOPS_PER_TASK, volume(batch.fold.axes))
    yield SubstitutionSchedule(items_per_task(volume(batch.axes), fewest))


class _Vector:
    def __init__(self, t: Problem) -> None:
        self.t, (i, k) = t, t.fold.axes
        self._x, self._taken = t.p.local(t.dtype, t.size), t.p.local(t.dtype, _SIDE * _SIDE)
        steps = (stride(x.offset, i) for x in only(Load, [t.lower(i, k)]))
        self._is_by_columns = any(step in (1, -1) for step in steps)

    def x(self, row: Value) -> Load:
        """The right-hand side, until the solution takes its place."""
        return self.t.load(self._x, row)

    def _take_rows_above(self, block: Value, rows: int) -> None:
        t, top = self.t, block * _SIDE
        row, column, tile = map(t.b.new_axis, (rows, _SIDE, t.size // _SIDE))
        outer, inner = (column, row) if self._is_by_columns else (row, column)
        grid, left = varying((outer, inner)), tile * _SIDE + column
        taken = t.load(self._taken, outer * _SIDE + inner)
        t.assign(grid, (taken, taken.like(0)))
        with t.p.loops((tile,), stop=block):
            t.assign(grid, (taken, fma(t.lower(top + row, left), self.x(left), taken)))
        rest = self.x(top + row) - t.b.total("add", taken, 0, (column,))
        t.assign(varying((row,)), (self.x(top + row), rest))

    def _solve_block(self, block: Value, rows: int) -> None:
        t, top, found = self.t, block * _SIDE, list[Value]()
        with t.p.when(block.to(S32) > 0):
            self._take_rows_above(block, rows)
        for row in (top + n for n in range(rows)):
            x: Value = self.x(row)
            for above, each in enumerate(found):
                x = fma(-t.lower(row, top + above), each, x)
            found.append(x if "unit" in t.fold.method else x / t.lower(row, row))
        t.assign((), *((self.x(top + n), x) for n, x in enumerate(found)))

    def solve(self) -> None:
        blocks, rest = divmod(self.t.size, _SIDE)
        with self.t.p.loops((block := self.t.b.new_axis(blocks),)):
            self._solve_block(block, _SIDE)
        if rest:
            self._solve_block(self.t.b.index(blocks), rest)


def build(batch: Batch, schedule: SubstitutionSchedule, p: ProgramBuilder) -> None:
    with each_problem(batch, schedule.vectors_per_task, p) as t:
        vector, i = _Vector(t), batch.fold.axes[0]
        t.assign((i,), (vector.x(i), t.given))
        vector.solve()
        t.finish(vector.x(i))
