"""What the families for the op `eliminate` share: a task takes its problems one at a time."""

import contextlib
from collections.abc import Iterator

from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Elimination, Load, results_of, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record


@record
class Batch:
    nest: Nest
    fold: Elimination
    target: VectorTarget

    @property
    def axes(self) -> Index:
        """Those that tell its problems apart."""
        return tuple(x for x in self.nest.grid if x not in self.fold.axes)


class Problem:
    """The one that a task is at."""

    def __init__(self, batch: Batch, number: Value, p: ProgramBuilder) -> None:
        self.p, self.b, self.fold, self.target = p, builder_of(number), batch.fold, batch.target
        place = unflatten_index(number, [x.extent for x in batch.axes])
        self._nest, self._positions = batch.nest, dict(zip(batch.axes, place, strict=True))
        self.given, *self._others = substitute(batch.fold.args, self._positions)
        self.dtype, self.size = self.given.dtype, batch.fold.axes[0].extent

    def lower(self, row: Value, column: Value) -> Value:
        """Of a solve's triangle."""
        return substitute(self._others, {self.fold.axes[0]: row, self.fold.axes[-1]: column})[0]

    def load(self, buffer: int, offset: Value | int) -> Load:
        load = self.b.load(buffer, self.dtype, self.b.index(0) + offset)
        assert isinstance(load, Load)
        return load

    def assign(self, grid: Index, *pairs: tuple[Load, Value]) -> None:
        stores = [Store(place.buffer, place.offset, (x,)) for place, x in pairs]
        add_nest(self.p, Nest(grid, stores), self.target)

    def finish(self, answer: Value) -> None:
        """Does the nest's own stores."""
        (result,) = results_of(self.fold, self._nest.values)
        using = substitute_nest(self._nest, self._positions | {result: answer})
        grid = tuple(x for x in self._nest.grid if x in self.fold.axes)
        add_nest(self.p, Nest(grid, using.stores), self.target)


@contextlib.contextmanager
def each_problem(batch: Batch, per_task: int, p: ProgramBuilder) -> Iterator[Problem]:
    b, count = builder_of(batch.fold), volume(batch.axes)
    task, turn = b.new_axis(ceil_div(count, per_task)), b.new_axis(per_task)
    with p.parallel((task,)), p.loops((turn,), stop=b.cap(count - task * per_task, per_task)):
        yield Problem(batch, b.cap(task * per_task + turn, count - 1), p)
