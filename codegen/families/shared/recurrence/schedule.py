"""Decides whether a loop suits one kernel, and how many lanes a task takes through it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.families.shared.recurrence.batches import (
    ParallelAxis,
    accesses,
    find_batches,
)
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.unrolling import unrolled_size
from jax_kiln.codegen.kernel.values import (
    Argsort,
    Dot,
    Elimination,
    Fourier,
    Load,
    Scan,
    mask_of,
    only,
    reachable,
    stride,
)
from jax_kiln.codegen.loops.ir import (
    Compute,
    For,
    LoopProgram,
    Statement,
    While,
    bodies_of,
    nests_of,
)
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import power_of_two_below
from jax_kiln.support.records import record

MOST_UNROLLED = 1500  # Values in one nest.
_MOST_VALUES = 4000  # In all. LLVM's time grows faster than a function's size.
MOST_STEP_WORK = 4096  # Operations in a nest. Beside more, the cost of a call is nothing.
_MOST_LANE_ELEMENTS = 512
_MOST_REPEATED = 3
_FEWEST_LANES = 8
_STREAMING_LANES = 1024  # Shorter runs through memory would defeat the prefetcher.
_MOST_UNWATCHED_STEPS = 1 << 22  # For a target whose kernels cannot be cancelled.


class Recurrence(NamedTuple):
    program: LoopProgram
    batches: list[ParallelAxis]
    lanes: list[ParallelAxis]
    """Those of them that together make up the lanes, from the outermost in memory."""
    target: Target


@record
class RecurrenceSchedule:
    lanes: int
    """In a task. It is 1 for a single recurrence."""


def _work(nest: Nest, per_point_of: Sequence[Value] = ()) -> int:
    others = ~mask_of(per_point_of)
    counted = (x for x in nest.values if is_arithmetic(x) or isinstance(x, Load))
    stored = (store.offset for store in nest.stores)
    return sum(nest.regions.trips(x.free & others) for x in (*counted, *stored))


def steps_of(body: Sequence[Statement]) -> float:
    inner = (
        (x.axis.extent if isinstance(x, For) else math.inf if isinstance(x, While) else 1)
        * max(map(steps_of, bodies_of(x)), default=1)
        for x in body
    )
    return max(inner, default=1)


def in_loop(program: LoopProgram) -> list[Nest]:
    return nests_of(each for each in program.body if not isinstance(each, Compute))


def _rereads_memory(program: LoopProgram) -> bool:
    """Whether the loop loads from one of the kernel's buffers that it also stores to."""
    nests = in_loop(program)
    stored = {store.buffer for nest in nests for store in nest.stores if store.buffer >= 0}
    return any(load.buffer in stored for nest in nests for load in only(Load, nest.values))


def _moves_with_time(nest: Nest, offset: Value) -> bool:
    return bool(offset.free & ~mask_of(nest.regions.axes) or only(Load, reachable([offset])))


def _lane_elements(program: LoopProgram, batches: Sequence[ParallelAxis]) -> int:
    sizes = ((~n, local.size) for n, local in enumerate(program.locals))
    return sum(
        size // math.prod(x.extent for x in batches if x.strides.get(n)) for n, size in sizes
    )


def _count(batches: Sequence[ParallelAxis]) -> int:
    return math.prod(each.extent for each in batches)


def _memory_steps(program: LoopProgram, batch: ParallelAxis) -> list[tuple[int | None, bool]]:
    """For each of the loop's accesses: its stride along `batch`, and if it moves with time."""
    repeated = set(map(id, in_loop(program)))
    return [
        (stride(offset, axis) if axis else 0, _moves_with_time(nest, offset))
        for nest, axis in zip(nests_of(program.body), batch.axes, strict=True)
        for buffer, offset in accesses(nest)
        if buffer >= 0 and id(nest) in repeated
    ]


def _lanes_among(program: LoopProgram, batches: list[ParallelAxis]) -> list[ParallelAxis]:
    """The run of batches that memory has one inside the other, and that gathers the least."""
    steps = [[step for step, _ in _memory_steps(program, each)] for each in batches]
    # Without memory to decide, the order is that of the largest buffer.
    ranked = sorted(range(len(batches)), key=lambda n: max(batches[n].strides.values()))
    runs = []
    for first in ranked:
        run = [first]
        for _ in ranked:
            onward = [step and step * batches[run[0]].extent for step in steps[run[0]]]
            fitting = (n for n in ranked if n not in run and steps[n] == onward)
            run[:0] = itertools.islice(fitting, 1)
        gathers, lanes = sum(step not in (0, 1) for step in steps[first]), [batches[n] for n in run]
        runs += [((gathers, -min(_count(lanes), _STREAMING_LANES)), lanes)] * (
            _count(lanes) >= _FEWEST_LANES
        )
    return min(runs, key=lambda run: run[0])[1] if runs else []


def _is_worth_batching(r: Recurrence) -> bool:
    """Whether a lane's state is small, and little work is the same for all lanes."""
    if not r.lanes or _lane_elements(r.program, r.batches) > _MOST_LANE_ELEMENTS:
        return False
    if _rereads_memory(r.program) and _count(r.lanes) % _FEWEST_LANES:
        return False
    needed = done = 0.0
    for place, nest in enumerate(nests_of(r.program.body)):
        needed += (work := _work(nest))
        is_scalar = not any(each.axes[place] for each in r.lanes)  # A block does those once.
        done += work * _count([x for x in r.batches if not x.axes[place]]) / (4 if is_scalar else 1)
    return done <= _MOST_REPEATED * needed


def _fits_in_registers(program: LoopProgram, axes: list[list[Value]]) -> bool:
    nests = nests_of(program.body)
    if any(only(Scan, nest.values) for nest in nests) or _rereads_memory(program):
        return False
    is_indexed = any(n < 0 and _moves_with_time(x, at) for x in nests for n, at in accesses(x))
    return not is_indexed and sum(map(unrolled_size, nests, axes)) <= MOST_UNROLLED


def match(program: LoopProgram, target: Target) -> Recurrence | None:
    nests = nests_of(program.body)
    values = [x for nest in nests for x in nest.values]
    is_tiled = any(dot.precision for dot in only(Dot, values))
    if is_tiled or any(isinstance(x, (Argsort, Elimination, Fourier)) for x in values):
        return None
    if not 0 < len(values) <= _MOST_VALUES:
        return None
    batches = find_batches(program)
    if not _is_worth_batching(
        r := Recurrence(program, batches, _lanes_among(program, batches), target)
    ):
        r = Recurrence(program, [], [], target)
    axes = [[x for each in r.batches if (x := each.axes[n])] for n in range(len(nests))]
    if max(map(_work, nests, axes)) > MOST_STEP_WORK:
        return None
    if isinstance(target, VectorTarget):
        return r
    # Other targets' threads have only registers, and no flag to poll.
    is_short = steps_of(program.body) <= _MOST_UNWATCHED_STEPS
    return r if is_short and _fits_in_registers(program, axes) else None


def schedules(r: Recurrence) -> Iterator[RecurrenceSchedule]:
    """Blocks overlap where they do not divide the batch, so there a buffer must not be reread."""
    program, target, count = r.program, r.target, _count(r.lanes)
    lanes = 4 * target.lanes  # Several vectors hide each other's latency.
    if r.lanes and isinstance(target, VectorTarget):
        elements = max(_lane_elements(program, r.batches), 1)
        if any(step and moves for step, moves in _memory_steps(program, r.lanes[-1])):
            per_thread = _count(r.batches) // target.threads
            cached = target.l1_bytes // (4 * elements)
            lanes = max(lanes, min(_STREAMING_LANES, per_thread, cached))
        elif elements > target.registers:
            lanes //= 2
    lanes = power_of_two_below(min(lanes, count))
    spare = 0 if _rereads_memory(program) else count / 4
    while lanes > _FEWEST_LANES and -count % lanes > spare:
        lanes //= 2
    sizes = (n for n in (lanes, lanes // 2, lanes // 4) if n >= min(lanes, _FEWEST_LANES))
    return map(RecurrenceSchedule, sizes)
