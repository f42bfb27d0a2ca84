"""Writes a grid's loops: its tasks, the programs that each takes in turn, and their nests."""

import dataclasses
from collections.abc import Sequence

from jax_kiln.codegen.families.shared.grid import tile_nests, vector_nests
from jax_kiln.codegen.families.shared.grid.schedule import Grid, GridSchedule
from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.values import varying
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import For, Statement, While, bodies_of, walk, with_bodies
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

_MOST_UNPOLLED_TRIPS = 1024


def _polling(body: Sequence[Statement]) -> list[Statement]:
    polling = []
    for s in body:
        s = with_bodies(s, [_polling(each) for each in bodies_of(s)])
        if isinstance(s, For):
            is_outer = any(isinstance(x, For) for x in walk(s.body))
            s = dataclasses.replace(s, polls=is_outer or s.axis.extent > _MOST_UNPOLLED_TRIPS)
        polling.append(dataclasses.replace(s, polls=True) if isinstance(s, While) else s)
    return polling


def build(grid: Grid, schedule: GridSchedule, p: ProgramBuilder) -> None:
    b, body, tasks = grid.kernel.builder, grid.body, list[Value]()
    p.program.locals = list(grid.kernel.program.locals)
    for axis, parts in reversed(list(zip(grid.parallel, schedule.parts, strict=True))):
        tasks.insert(0, part := axis if parts == axis.extent else b.new_axis(parts))
        if part is not axis:
            start = part * (span := ceil_div(axis.extent, parts))
            bounds = (start, b.cap(start + span, axis.extent)) if parts > 1 else ()
            body = [For(axis, body, *bounds)]
    if isinstance(grid.target, VectorTarget):
        body = vector_nests.write(p, _polling(body), grid.kernel.scratch, grid.target)
    else:
        assert grid.registers
        task = flat_index(varying(tasks), b)
        body = tile_nests.write(p, body, grid.registers, grid.kernel.workspaces, task)
    with p.parallel(tuple(tasks)):
        p.extend(body)
