"""Writes a grid's loops: its tasks, the programs that each takes in turn, and their nests."""

from collections.abc import Sequence

from jax_kiln.codegen.families.shared.grid import tile_nests, vector_nests
from jax_kiln.codegen.families.shared.grid.schedule import Grid, GridSchedule
from jax_kiln.codegen.kernel.blocks import flat_index
from jax_kiln.codegen.kernel.values import varying
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import For, Statement, bodies_of, with_bodies
from jax_kiln.codegen.schedule.statements import polling
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div


def _polling(body: Sequence[Statement]) -> list[Statement]:
    return [polling(with_bodies(s, list(map(_polling, bodies_of(s))))) for s in body]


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
