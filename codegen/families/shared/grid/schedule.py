"""Decides how many tasks a grid's programs are dealt out to."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.families.shared.grid.parallelism import inherited_scratch, parallel_ids
from jax_kiln.codegen.families.shared.grid.registers import Registers
from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.ir import Buffer, Nest, Store
from jax_kiln.codegen.kernel.values import varying, volume
from jax_kiln.codegen.loops.grids import GridKernel
from jax_kiln.codegen.loops.ir import Compute, For, Statement, While, bodies_of
from jax_kiln.codegen.schedule.tasks import MOST_TASKS
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.scalar import Index
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_WORK_PER_TASK = 1 << 17  # Values, of which a thread gets through that many in a few microseconds.
_GUESSED_TRIPS = 32
_BLOCKS_PER_MULTIPROCESSOR = 8
_MOST_WORKSPACE_BYTES = 256 << 20
_MOST_BLOCKS = 1 << 30


class Grid(NamedTuple):
    kernel: GridKernel
    parallel: Index
    body: list[Statement]
    """What one point of the parallel ids does."""
    registers: Registers | None
    """For a target whose tasks have no memory of their own."""
    target: Target


@record
class GridSchedule:
    parallel: tuple[int, ...]
    """The grid's dimensions along which programs run in any order."""
    parts: tuple[int, ...]
    """How many parts each of those is dealt out in."""
    spilled_bytes: int
    """Of a task's arrays on a GPU, those that are in memory and not in registers."""


def _work(body: Sequence[Statement]) -> int:
    total = 0
    for s in body:
        trips = s.axis.extent if isinstance(s, For) else _GUESSED_TRIPS * isinstance(s, While) or 1
        total += trips * sum(map(_work, bodies_of(s)))
        if isinstance(s, Compute):
            total += sum(s.nest.regions.trips(x.free) for x in s.nest.values)
            total += s.nest.regions.trips(-1)
    return total


def _clearing(kernel: GridKernel, buffer: int) -> Compute:
    b, dtype = kernel.builder, kernel.program.buffer(buffer).dtype
    axes = tuple(map(b.new_axis, kernel.scratch[buffer]))
    return Compute(
        Nest(varying(axes), [Store(buffer, flat_index(axes, b), (b.constant(0, dtype),))])
    )


def match(kernel: GridKernel, target: Target) -> Grid:
    parallel, body = parallel_ids(kernel), kernel.program.body
    sequential = [axis for axis in varying(kernel.ids) if axis not in parallel]
    for axis in reversed(sequential):
        body = [For(axis, body)]
    body = [*(_clearing(kernel, n) for n in inherited_scratch(kernel, sequential)), *body]
    program = dataclasses.replace(kernel.program, body=body)
    registers = Registers(program, target) if isinstance(target, TileTarget) else None
    return Grid(kernel, parallel, body, registers, target)


def _most_tasks(grid: Grid, spilled_bytes: int) -> int:
    if not isinstance(grid.target, TileTarget):
        work = volume(grid.kernel.ids) * _work(grid.kernel.program.body)
        return min(work // _WORK_PER_TASK, MOST_TASKS)
    if not spilled_bytes:
        return _MOST_BLOCKS
    resident = _BLOCKS_PER_MULTIPROCESSOR * grid.target.multiprocessors
    return min(resident, _MOST_WORKSPACE_BYTES // spilled_bytes)


def schedules(grid: Grid) -> Iterator[GridSchedule]:
    spilled = sum(each.nbytes for each in grid.registers.spills) if grid.registers else 0
    room, parts = _most_tasks(grid, spilled), []
    for axis in grid.parallel:
        parts.append(ceil_div(axis.extent, ceil_div(axis.extent, max(room, 1))))
        room //= parts[-1]
    yield GridSchedule(tuple(map(grid.kernel.ids.index, grid.parallel)), tuple(parts), spilled)


def workspaces(kernel: GridKernel, target: Target) -> list[Buffer]:
    """The results that a kernel needs for what its tasks spill."""
    if not isinstance(target, TileTarget):
        return []
    grid = match(kernel, target)
    assert grid.registers
    tasks = math.prod(next(schedules(grid)).parts)
    return [Buffer(dtype, tasks * size) for dtype, size in grid.registers.spills]
