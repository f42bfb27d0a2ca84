"""Takes the body of each `grid` through the passes, as a small program for one task.

It comes after layouts, which the body's refs take from the kernel's operands and results.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.codegen.families.shared import grid as family
from jax_kiln.codegen.loops.grids import lower_grid
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, copy_of, rewrite_all
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.grids import grid_in, parameters_of
from jax_kiln.hlo.ops.reduction import identity, monoid
from jax_kiln.hlo.shape import Shape
from jax_kiln.support.errors import Unimplemented

_Passes = Sequence[Callable[[Module], bool]]
PassesFor = Callable[[Target], tuple[_Passes, _Passes]]
"""Gives the pipeline's passes that a body needs: those before fusion, and the rest."""

_STRUCTURE = "parameter constant tuple get-tuple-element opt-barrier while conditional".split()


def _check_ops(body: Module, grid: Instruction) -> None:
    """A task can neither call out nor talk to other devices."""
    for x in body.host_instructions():
        if OPS[x.opcode].category is Category.HOST and x.opcode not in _STRUCTURE:
            raise Unimplemented(
                f"kiln cannot compile {x.attrs.get('target', x.opcode)} inside the kernel "
                f"{grid['name']}, used by {x.source}."
            )


def _by_dimensions(b: Builder, x: Instruction) -> Instruction | None:
    """A tile that is in registers can only be reduced along one dimension at a time."""
    if x.opcode != "reduce" or len(x["dimensions"]) < 2 or not (opcode := monoid(x.called[0])):
        return None
    total, init = x.operands
    if x.dtype.wide is not x.dtype or splat_value(init) != identity(opcode, x.dtype):
        return None
    for dim in sorted(x["dimensions"], reverse=True):
        total = b.make("reduce", [total, init], called=x.called, dimensions=(dim,))
    return total


def _optimized(grid: Instruction, target: Target, passes_for: PassesFor) -> Computation:
    body, parameters = Module(grid["name"], copy_of(grid.called[0])), parameters_of(grid)
    refs = [*grid.shape.leaves(), *(x.shape for x in grid.operands[grid["updated"] :])]
    body.parameter_layouts = {
        n: x.minor_to_major for n, x in enumerate(refs, len(parameters.ids)) if x.layout
    }
    target = dataclasses.replace(target, threads=1, launch_seconds=0)
    before_fusion, from_fusion = passes_for(target)
    rewrite_all(body, lambda _, x: x.operands[0] if x.opcode == "sharding" else None, ["sharding"])
    for run in before_fusion:
        run(body)
    if isinstance(target, TileTarget):
        rewrite_all(body, _by_dimensions, ["reduce"])
    _check_ops(body, grid)
    for run in from_fusion:
        run(body)
    return body.entry


def _add_workspaces(fusion: Instruction, grid: Instruction, target: Target) -> None:
    """As more results, which nothing uses."""
    if buffers := family.workspaces(lower_grid(fusion, grid, target), target):
        (fused,), b = fusion.called, Builder(grid.source)
        spare = [b.zeros(Shape(dtype, (size,))) for dtype, size in buffers]
        fused.root = b.tuple([*b.unpack(grid), *spare])
        fused.instructions += b.instructions
        fusion.shape = fused.root.shape


def optimize_grids(module: Module, target: Target, passes_for: PassesFor) -> bool:
    found = [(x, grid) for x in module.host_instructions() if (grid := grid_in(x))]
    bodies: dict[object, Computation] = {}
    for fusion, grid in found:
        key = grid.called[0], grid.shape, *(x.shape for x in grid.operands)
        if key not in bodies:
            bodies[key] = _optimized(grid, target, passes_for)
        grid.called = (bodies[key],)
        if isinstance(target, TileTarget):
            _add_workspaces(fusion, grid, target)
    return bool(found)
