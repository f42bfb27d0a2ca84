"""Merges pairs of sorted runs on a CPU, by merge path.

A pair's output is cut into equal streams. A binary search finds where each begins in the two runs,
and a task takes a few streams in step, since each one waits for its last comparison.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Load, Merge, Result, only, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.dtypes import S64
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_STREAMS = 4
_FEWEST_IN_A_TASK = 1024
_TASKS_PER_THREAD = 4


class RowMerge(NamedTuple):
    nest: Nest
    merge: Merge
    order: Value
    """The merge's result, as the nest uses it."""
    rows: Index
    pairs: int
    """In a row."""
    target: VectorTarget


@record
class MergeSchedule:
    tasks_per_pair: int
    streams_per_task: int


def match(nest: Nest, target: Target) -> RowMerge | None:
    for result in only(Result, nest.values):
        if isinstance(merge := result.fold, Merge) and isinstance(target, VectorTarget):
            rows = tuple(axis for axis in nest.grid if axis not in merge.axes)
            pairs = ceil_div(volume(merge.axes), 2 * merge.run)
            return RowMerge(nest, merge, result, rows, pairs, target)
    return None


def schedules(m: RowMerge) -> Iterator[MergeSchedule]:
    if m.merge.less:  # If it is inconsistent, streams might repeat some elements and lose others.
        yield MergeSchedule(1, 1)
        return
    wanted = ceil_div(_TASKS_PER_THREAD * m.target.threads, volume(m.rows) * m.pairs)
    yield MergeSchedule(min(wanted, ceil_div(m.merge.run * 2, _FEWEST_IN_A_TASK)), _STREAMS)


class _Pair:
    """Writes a task's work on one pair of runs. Positions count from the start of the row."""

    def __init__(self, m: RowMerge, number: Value, p: ProgramBuilder) -> None:
        self.m, self.p, (self.axis,), self.b = m, p, m.merge.axes, builder_of(m.order)
        run, length = m.merge.run, self.axis.extent
        self.first = number.to(S64) * (2 * run)
        ends = (self.b.apply("min", self.first + n * run, length) for n in (1, 2))
        self.middle, self.end = self.variables(list(ends))

    def variables(self, values: Sequence[Value]) -> list[Value]:
        """Loads of new local scalars that begin with these values."""
        loads = [self.b.load(self.p.local(x.dtype, 1), x.dtype, self.b.index(0)) for x in values]
        self._assign(loads, values)
        return loads

    def _assign(
        self, variables: Sequence[Value], values: Sequence[Value], others: Sequence[Store] = ()
    ) -> None:
        pairs = zip(only(Load, variables), values, strict=True)
        stores = [Store(variable.buffer, variable.offset, (x,)) for variable, x in pairs]
        add_nest(self.p, Nest((), [*others, *stores]), self.m.target)

    def _index(self, position: Value) -> Value:
        return self.b.to_index(position, 0, self.axis.high)

    def _is_less(self, *positions: Value) -> Value:
        merge, indices = self.m.merge, map(self._index, positions)
        keys = [key for index in indices for key in substitute(merge.args, {self.axis: index})]
        if merge.less is None:
            return keys[0] < keys[1]
        return substitute(merge.less.results, dict(zip(merge.less.formals, keys, strict=True)))[0]

    def _right_is_first(self, left: Value, right: Value) -> Value:
        """Whether the right run has an element at `right`, and it precedes the one at `left`."""
        return (right < self.end) & self._is_less(self.b.apply("min", right, self.axis.high), left)

    def search(self, starts: Sequence[Value]) -> list[Value]:
        """Variables that hold how far the left run has been taken at each start of the output."""
        b, rounds = self.b, self.m.merge.run.bit_length()
        least = (b.apply("max", self.first, x - (self.end - self.middle)) for x in starts)
        lefts, bit, further = self.variables(list(least)), b.new_axis(rounds), []
        jump = self.first.like(1 << rounds - 1) >> bit.to(S64)
        for start, left in zip(starts, lefts, strict=True):
            tried = b.apply("min", left + jump, b.apply("min", start, self.middle))
            last = b.apply("max", tried - 1, 0)
            further.append(
                self._right_is_first(last, self.middle + start - tried).where(left, tried)
            )
        with self.p.loops((bit,)):
            self._assign(lefts, further)
        return lefts

    def steps_left(self, start: Value, left: Value) -> Value:
        """How many steps a stream can take before either run might be used up."""
        return self.b.apply("min", self.middle - left, self.end - (self.middle + start - left))

    def advance(self, positions: Sequence[Value], lefts: Sequence[Value], tests_ends: bool) -> None:
        """Gives each of these positions of the output its element."""
        stores, further = [], []
        for position, left in zip(positions, lefts, strict=True):
            right = self.middle + position - left
            if tests_ends:
                takes_left = left.ne(self.middle) & ~self._right_is_first(left, right)
            else:
                takes_left = ~self._is_less(right, left)
            source = self._index(takes_left.where(left, right))
            known = {self.axis: self._index(position), self._index(self.m.order): source}
            stores += substitute_nest(self.m.nest, known).stores
            further.append(left + takes_left.to(S64))
        self._assign(lefts, further, stores)


def build(m: RowMerge, schedule: MergeSchedule, p: ProgramBuilder) -> None:
    b, streams = builder_of(m.order), schedule.streams_per_task
    number, task = b.new_axis(m.pairs), b.new_axis(schedule.tasks_per_pair)
    count = schedule.tasks_per_pair * streams
    longest = ceil_div(min(2 * m.merge.run, volume(m.merge.axes)), count)
    step = b.new_axis(max(longest, 2))  # An axis of one step would be no loop.
    with p.parallel((*m.rows, number, task)):
        pair = _Pair(m, number, p)
        length = pair.end - pair.first
        # All streams have one length, so neighbours may both write the element between them.
        steps, own = (length + (count - 1)) / count, (task * streams + n for n in range(streams))
        starts = pair.variables([pair.first + length * n.to(S64) / count for n in own])
        lefts = pair.search(starts) if count > 1 else pair.variables(starts)
        smaller = functools.partial(b.apply, "min")
        (safe,) = pair.variables(
            [functools.reduce(smaller, map(pair.steps_left, starts, lefts), steps)]
        )
        turn, stop = (b.to_index(x, 0, step.extent) for x in (safe, steps))
        positions = [start + step.to(S64) for start in starts]
        with p.loops((step,), stop=turn):
            pair.advance(positions, lefts, tests_ends=False)
        with p.loops((step,), start=turn, stop=stop):
            pair.advance(positions, lefts, tests_ends=True)
