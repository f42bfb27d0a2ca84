"""Takes the body of each `grid` through the passes, as a small program for one task.

It comes after layouts, which the body's refs take from the kernel's operands and results.
"""

import dataclasses

from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.codegen.families.shared import grid as family
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.loops.grids import lower_grid
from jax_kiln.codegen.passes.expand.expand_ops import expand_ops
from jax_kiln.codegen.passes.expand.expand_reducers import expand_reducers
from jax_kiln.codegen.passes.fuse.fuse import fuse
from jax_kiln.codegen.passes.fuse.remove_barriers import remove_barriers
from jax_kiln.codegen.passes.loops.simplify_loops import simplify_loops
from jax_kiln.codegen.passes.memory.alias_branches import alias_branches
from jax_kiln.codegen.passes.memory.assign_layouts import assign_layouts
from jax_kiln.codegen.passes.memory.insert_copies import insert_copies
from jax_kiln.codegen.passes.memory.schedule import schedule
from jax_kiln.codegen.passes.normalise.flatten_tuples import flatten_tuples
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.normalise.order_reductions import order_reductions
from jax_kiln.codegen.passes.normalise.remove_empty_arrays import remove_empty_arrays
from jax_kiln.codegen.passes.simplify.simplify import simplify
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, copy_of, rewrite_all
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.grids import grid_in, parameters_of
from jax_kiln.hlo.ops.reduction import identity, monoid
from jax_kiln.hlo.shape import Shape
from jax_kiln.support.errors import Unimplemented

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


def _optimized(grid: Instruction, target: Target) -> Computation:
    body, parameters = Module(grid["name"], copy_of(grid.called[0])), parameters_of(grid)
    refs = [*grid.shape.leaves(), *(x.shape for x in grid.operands[grid["updated"] :])]
    body.parameter_layouts = {
        n: x.minor_to_major for n, x in enumerate(refs, len(parameters.ids)) if x.layout
    }
    target = dataclasses.replace(target, threads=1, launch_seconds=0)
    inline_calls(body)
    rewrite_all(body, lambda _, x: x.operands[0] if x.opcode == "sharding" else None, ["sharding"])
    expand_reducers(body, target)
    order_reductions(body)
    for run in (flatten_tuples, remove_empty_arrays, simplify):
        run(body)
    expand_ops(body, target)
    if isinstance(target, TileTarget):
        rewrite_all(body, _by_dimensions, ["reduce"])
    simplify_loops(body, target)
    simplify(body)
    _check_ops(body, grid)
    fuse(body, target)
    remove_barriers(body)
    alias_branches(body)
    assign_layouts(body, target)
    schedule(body)
    insert_copies(body, KernelTable(target).may_share)
    return body.entry


def _add_workspaces(fusion: Instruction, grid: Instruction, target: Target) -> None:
    """As more results, which nothing uses."""
    if buffers := family.workspaces(lower_grid(fusion, grid, target), target):
        (fused,), b = fusion.called, Builder(grid.source)
        spare = [b.zeros(Shape(dtype, (size,))) for dtype, size in buffers]
        fused.root = b.tuple([*b.unpack(grid), *spare])
        fused.instructions += b.instructions
        fusion.shape = fused.root.shape


def optimize_grids(module: Module, target: Target) -> bool:
    found = [(x, grid) for x in module.host_instructions() if (grid := grid_in(x))]
    bodies: dict[object, Computation] = {}
    for fusion, grid in found:
        key = grid.called[0], grid.shape, *(x.shape for x in grid.operands)
        if key not in bodies:
            bodies[key] = _optimized(grid, target)
        grid.called = (bodies[key],)
        if isinstance(target, TileTarget):
            _add_workspaces(fusion, grid, target)
    return bool(found)
