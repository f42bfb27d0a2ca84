"""On a GPU: gives each of a program's nests its tiles, in one block of threads."""

import dataclasses
from collections.abc import Sequence

from jax_kiln.codegen.families.gpu import tensor_product, thread_tiles
from jax_kiln.codegen.families.shared.grid.registers import RegisterNest, Registers
from jax_kiln.codegen.families.shared.grid.tasks import TaskBuilder
from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, substitute_nest
from jax_kiln.codegen.kernel.values import Load
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Barrier, Block, Compute, Matmul, Statement, walk
from jax_kiln.codegen.schedule.dependences import scanned_axes
from jax_kiln.codegen.schedule.products import find_product
from jax_kiln.codegen.schedule.recipes import Recipe, in_one_tile
from jax_kiln.codegen.schedule.statements import relocated, touches, with_nests
from jax_kiln.codegen.target import TileTarget
from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.scalar import Value

_ELEMENTS_PER_WARP = 2048
_STAGES = 2


def _multiplied(p: ProgramBuilder, nest: Nest, tile: RegisterNest) -> Nest:
    """Writes the nest's product, and returns the rest of it."""
    product = find_product(nest)
    assert product and tile.product
    product = product if product.m == tile.product.m else product.swapped()
    (m,), (n,), (k,), dtype = product.m, product.n, product.k, product.result.dtype
    b, (left, right) = builder_of(m), tensor_product.as_stored(product.a, product.b)
    sums = b.node(Load, dtype, (m * n.extent + n,), p.local(dtype, m.extent * n.extent), ())
    precision = tensor_product.precision_for(product.precision, left.dtype, k.extent)
    p.add(Matmul(sums, left, right, (m,), n, (k,), b.constant(False, PRED), b.index(0), precision))
    return substitute_nest(nest, {product.result: sums})


def _at_once(p: ProgramBuilder, nest: Nest, tile: RegisterNest, registers: Registers) -> None:
    nest = _multiplied(p, nest, tile) if tile.product else nest
    blocks = {x: Block(x, registers.block_size(x), n) for x, n in tile.dimensions.items()}
    p.add(in_one_tile(nest, blocks))


def _in_loops(p: ProgramBuilder, nest: Nest, target: TileTarget) -> None:
    """With the tiles that it would have had alone, one after another."""
    nest, target = simplify_axes(nest), dataclasses.replace(target, multiprocessors=1)
    if product := tensor_product.match(nest, target):
        schedule = p.choices.take(tensor_product.schedules(product))
        # It is one task's work, so it has no say in how many blocks the whole grid gets.
        schedule = dataclasses.replace(schedule, stages=_STAGES, persistent_blocks=0)
        tensor_product.build(product, schedule, p)
        return
    alone = p.choices.take(thread_tiles.schedules(thread_tiles.Tiles(nest, target))).recipe.tiling
    order = sorted(nest.grid, key=lambda x: (x in scanned_axes(nest), x in nest.serial))
    recipe = Recipe.of(nest).reorder(tuple(order))
    for block in (x for x in alone.blocks if x.axis not in nest.serial):
        recipe = recipe.tile(block)
    for fold, block in alone.fold_blocks:
        recipe = recipe.tile_fold(fold, block)
    p.add(recipe.statement)


def write(
    outer: ProgramBuilder,
    body: list[Statement],
    registers: Registers,
    workspaces: Sequence[int],
    task: Value,
) -> list[Statement]:
    p, tiles = TaskBuilder(outer), iter(registers.tiles)
    shares = zip(workspaces, registers.spills, strict=True)
    places = {dtype: (number, task * size) for number, (dtype, size) in shares}
    homes = {}
    for number, start in registers.starts.items():
        workspace, first = places[p.program.buffer(number).dtype]
        homes[number] = workspace, first + start
    body = relocated(body, homes)
    in_memory = [x for s in walk(body) for x in touches(s) if x.buffer >= 0]
    stored = {x.buffer for x in in_memory if x.is_store}

    def statements(nest: Nest) -> list[Statement]:
        with p.inside([]) as written:
            if tile := next(tiles):
                _at_once(p, nest, tile, registers)
            else:
                _in_loops(p, nest, registers.target)
            if any(x.buffer in stored for x in touches(Compute(nest))):
                p.add(Barrier())
        return written

    body = with_nests(body, statements)
    largest = max((registers.elements(tile) for tile in registers.tiles if tile), default=0)
    warps = 4 if None in registers.tiles else max(largest // 128, 1)
    p.program.warps = max(
        p.program.warps, min(warps, 4 if largest <= 4 * _ELEMENTS_PER_WARP else 8)
    )
    p.program.stages = _STAGES if registers.has_products else 0
    return body
