"""Cholesky on a CPU: a task factorises one matrix at a time, in its own cache.

It finds the upper factor, whose rows are contiguous, a few rows at a time (left-looking). A
microkernel sums what the rows above take from them, and a small triangular solve finishes them.
"""

from collections.abc import Iterator

from jax_kiln.codegen.cost.vectors import padded_row
from jax_kiln.codegen.families.cpu.eliminations import Batch, Problem, each_problem
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import Elimination, Load, only, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Matmul
from jax_kiln.codegen.schedule.tasks import items_per_task
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.maths.floats import fma
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div, round_up
from jax_kiln.support.records import record

_VECTORS = 2
_FLOPS_PER_TASK = 100_000


@record
class CholeskySchedule:
    rows: int
    matrices_per_task: int


def match(nest: Nest, target: Target) -> Batch | None:
    for fold in only(Elimination, nest.values):
        if fold.method == "cholesky" and isinstance(target, VectorTarget):
            return Batch(nest, fold, target)
    return None


def schedules(m: Batch) -> Iterator[CholeskySchedule]:
    count, width = volume(m.axes), _VECTORS * m.target.lanes_of(m.fold.args[0].dtype)
    fewest = ceil_div(_FLOPS_PER_TASK, m.fold.axes[0].extent ** 3)
    rows = min(m.target.registers // (2 * _VECTORS), width)
    yield CholeskySchedule(rows, items_per_task(count, fewest))


class _Factor:
    """The factor is padded to whole panels of columns. Nothing that is used depends on the padding,
    or on what is below the diagonal, so those hold anything."""

    def __init__(self, t: Problem, rows: int) -> None:
        self.t, self.b, self.rows, p, dtype = t, t.b, rows, t.p, t.dtype
        self.width = _VECTORS * t.target.lanes_of(dtype)
        self.size = round_up(t.size, self.width)
        self.pitch = padded_row(self.size, dtype.itemsize)
        self._factor = p.local(dtype, (self.size + 1) * self.pitch)
        self._taken, self._corner = p.local(dtype, rows * self.width), p.local(dtype, rows * rows)
        self._roots = p.local(dtype, self.size)

    def factor(self, row: Value | int, column: Value) -> Load:
        """Row -1 is zeros, so that the first rows have something above them too."""
        return self.t.load(self._factor, column + (row + 1) * self.pitch)

    def root(self, row: Value) -> Load:
        """The factor's diagonal."""
        return self.t.load(self._roots, row)

    def _sum_rows_above(self, top: Value, left: Value) -> None:
        b, never = self.b, self.b.constant(False, PRED)
        row, column, k = map(b.new_axis, (self.rows, self.width, self.size + 1))
        above = self.size - 1 - k  # A product can leave out only its first steps.
        x, y = self.factor(above, top + row), self.factor(above, left + column)
        result, skipped = self.t.load(self._taken, row * self.width + column), self.size - top
        self.t.p.add(
            Matmul(
                result, x, y, (row,), column, (k,), never, skipped, "highest", self.rows, _VECTORS
            )
        )

    def _rest(self, top: Value, row: int, left: Value, column: Value) -> Value:
        taken = self.t.load(self._taken, column + row * self.width)
        return self.factor(top + row, left + column) - taken

    def _corner_at(self, row: int, column: int) -> Load:
        """Of the block on the diagonal. Its own diagonal has reciprocals."""
        return self.t.load(self._corner, row * self.rows + column)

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
        self.t.assign((), *pairs, *((self._corner_at(*place), x) for place, x in found.items()))

    def _solve_panel(self, top: Value, left: Value) -> None:
        column, solved = self.b.new_axis(self.width), list[Value]()
        for row in range(self.rows):
            x = self._rest(top, row, left, column)
            for above, each in enumerate(solved):
                x = fma(-self._corner_at(above, row), each, x)
            solved.append(x * self._corner_at(row, row))
        places = (self.factor(top + n, left + column) for n in range(self.rows))
        self.t.assign((column,), *zip(places, solved, strict=True))

    def factorise(self) -> None:
        b, p, column = self.b, self.t.p, self.b.new_axis(self.size)
        self.t.assign((column,), (self.factor(-1, column), b.constant(0, self.t.dtype)))
        block, panel = map(b.new_axis, (ceil_div(self.t.size, self.rows), self.size // self.width))
        top, left = block * self.rows, panel * self.width
        with p.loops((block,)), p.loops((panel,), start=top // self.width):
            self._sum_rows_above(top, left)
            with p.when(panel.to(S32).eq((top // self.width).to(S32))):
                self._factorise_corner(top, left)
            self._solve_panel(top, left)


def build(m: Batch, schedule: CholeskySchedule, p: ProgramBuilder) -> None:
    with each_problem(m, schedule.matrices_per_task, p) as t:
        f, (i, j) = _Factor(t, schedule.rows), m.fold.axes
        t.assign((j, i), (f.factor(j, i), t.given))
        f.factorise()
        row, column = i.to(S32), j.to(S32)
        diagonal = row.eq(column).where(f.root(i), t.given.like(0))
        t.finish((column < row).where(f.factor(j, i), diagonal))
