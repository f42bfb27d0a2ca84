"""Cholesky on a CPU: a task factorises one matrix at a time, in its own cache.

It finds the upper factor, whose rows are contiguous, a few rows at a time (left-looking). A
microkernel sums what the rows above take from them, and a small triangular solve finishes them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.vectors import CACHE_LINE
from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Elimination, Load, only, results_of, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Matmul
from jax_kiln.codegen.schedule.tasks import items_per_task
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.maths.floats import fma
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div, round_up
from jax_kiln.support.records import record

_VECTORS = 2
_FLOPS_PER_TASK = 100_000


class CholeskyBatch(NamedTuple):
    nest: Nest
    fold: Elimination
    batch: Index
    target: VectorTarget


@record
class CholeskySchedule:
    rows: int
    matrices_per_task: int


def match(nest: Nest, target: Target) -> CholeskyBatch | None:
    for fold in only(Elimination, nest.values):
        if fold.method == "cholesky" and isinstance(target, VectorTarget):
            return CholeskyBatch(
                nest, fold, tuple(x for x in nest.grid if x not in fold.axes), target
            )
    return None


def schedules(m: CholeskyBatch) -> Iterator[CholeskySchedule]:
    count, width = volume(m.batch), _VECTORS * m.target.lanes_of(m.fold.args[0].dtype)
    fewest = ceil_div(_FLOPS_PER_TASK, m.fold.axes[0].extent ** 3)
    rows = min(m.target.registers // (2 * _VECTORS), width)
    yield CholeskySchedule(rows, items_per_task(count, fewest))


class _Task:
    """The factor is padded to whole panels of columns. Nothing that is used depends on the padding,
    or on what is below the diagonal, so those hold anything."""

    def __init__(self, m: CholeskyBatch, rows: int, p: ProgramBuilder) -> None:
        self.p, self.b, self.target, self.rows = p, builder_of(m.fold), m.target, rows
        self.dtype = dtype = m.fold.args[0].dtype
        self.width = _VECTORS * m.target.lanes_of(dtype)
        self.size, line = round_up(m.fold.axes[0].extent, self.width), CACHE_LINE // dtype.itemsize
        self.pitch = (ceil_div(self.size, line) | 1) * line  # An odd one spreads over the cache.
        self._factor = p.local(dtype, (self.size + 1) * self.pitch)
        self._taken, self._corner = p.local(dtype, rows * self.width), p.local(dtype, rows * rows)
        self._roots = p.local(dtype, self.size)

    def _load(self, buffer: int, offset: Value | int) -> Load:
        load = self.b.load(buffer, self.dtype, self.b.index(0) + offset)
        assert isinstance(load, Load)
        return load

    def factor(self, row: Value | int, column: Value) -> Load:
        """Row -1 is zeros, so that the first rows have something above them too."""
        return self._load(self._factor, column + (row + 1) * self.pitch)

    def root(self, row: Value) -> Load:
        """The factor's diagonal."""
        return self._load(self._roots, row)

    def assign(self, grid: Index, pairs: Sequence[tuple[Load, Value]]) -> None:
        stores = [Store(place.buffer, place.offset, (x,)) for place, x in pairs]
        add_nest(self.p, Nest(grid, stores), self.target)

    def _sum_rows_above(self, top: Value, left: Value) -> None:
        b, never = self.b, self.b.constant(False, PRED)
        row, column, k = map(b.new_axis, (self.rows, self.width, self.size + 1))
        above = self.size - 1 - k  # A product can leave out only its first steps.
        x, y = self.factor(above, top + row), self.factor(above, left + column)
        result, skipped = self._load(self._taken, row * self.width + column), self.size - top
        self.p.add(
            Matmul(
                result, x, y, (row,), column, (k,), never, skipped, "highest", self.rows, _VECTORS
            )
        )

    def _rest(self, top: Value, row: int, left: Value, column: Value) -> Value:
        taken = self._load(self._taken, column + row * self.width)
        return self.factor(top + row, left + column) - taken

    def _corner_at(self, row: int, column: int) -> Load:
        """Of the block on the diagonal. Its own diagonal has reciprocals."""
        return self._load(self._corner, row * self.rows + column)

    def _factorise_corner(self, top: Value, left: Value) -> None:
        found, pairs = dict[tuple[int, int], Value](), list[tuple[Load, Value]]()
        for row in range(self.rows):
            for column in range(row, self.rows):
                x = self._rest(top, row, left, top % self.width + column)
                for above in range(row):
                    x = fma(-found[above, row], found[above, column], x)
                if column == row:
                    pairs.append((self.root(top + row), root := self.b.apply("sqrt", x)))
                found[row, column] = x.like(1) / root if column == row else x * found[row, row]
        self.assign((), pairs + [(self._corner_at(*place), x) for place, x in found.items()])

    def _solve_panel(self, top: Value, left: Value) -> None:
        column, solved = self.b.new_axis(self.width), list[Value]()
        for row in range(self.rows):
            x = self._rest(top, row, left, column)
            for above, each in enumerate(solved):
                x = fma(-self._corner_at(above, row), each, x)
            solved.append(x * self._corner_at(row, row))
        self.assign(
            (column,), [(self.factor(top + n, left + column), x) for n, x in enumerate(solved)]
        )

    def factorise(self, length: int) -> None:
        b, p, column = self.b, self.p, self.b.new_axis(self.size)
        self.assign((column,), [(self.factor(-1, column), b.constant(0, self.dtype))])
        block, panel = map(b.new_axis, (ceil_div(length, self.rows), self.size // self.width))
        top, left = block * self.rows, panel * self.width
        with p.loops((block,)), p.loops((panel,), start=top // self.width):
            self._sum_rows_above(top, left)
            with p.when(panel.to(S32).eq((top // self.width).to(S32))):
                self._factorise_corner(top, left)
            self._solve_panel(top, left)


def build(m: CholeskyBatch, schedule: CholeskySchedule, p: ProgramBuilder) -> None:
    (i, j), count, size = m.fold.axes, volume(m.batch), schedule.matrices_per_task
    t = _Task(m, schedule.rows, p)
    task, turn = t.b.new_axis(ceil_div(count, size)), t.b.new_axis(size)
    place = unflatten_index(t.b.cap(task * size + turn, count - 1), [x.extent for x in m.batch])
    positions = dict(zip(m.batch, place, strict=True))
    (given,), (result,) = substitute(m.fold.args, positions), results_of(m.fold, m.nest.values)
    row, column = i.to(S32), j.to(S32)
    lower = (column < row).where(t.factor(j, i), row.eq(column).where(t.root(i), given.like(0)))
    using = substitute_nest(m.nest, positions | {result: lower})
    with p.parallel((task,)), p.loops((turn,), stop=t.b.cap(count - task * size, size)):
        t.assign((j, i), [(t.factor(j, i), given)])
        t.factorise(i.extent)
        add_nest(p, Nest((i, j), using.stores), m.target)
