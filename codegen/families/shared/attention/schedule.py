"""Chooses attention's blocks, and what it does between one statistic and the next."""

from collections.abc import Iterator
from typing import Literal

from jax_kiln.codegen.families.cpu.packed_product.schedule import panel_width
from jax_kiln.codegen.families.gpu.tensor_product import as_stored
from jax_kiln.codegen.families.shared.attention.pattern import Attention
from jax_kiln.codegen.families.shared.attention.softmax import find_softmax
from jax_kiln.codegen.kernel.blocks import block_sizes
from jax_kiln.codegen.kernel.values import volume
from jax_kiln.codegen.loops.ir import tensor_size
from jax_kiln.codegen.target import TileTarget, VectorTarget
from jax_kiln.hlo.dtypes import F32
from jax_kiln.support.records import record

Passes = Literal["one", "keeping", "recomputing"]
"""One pass with a running maximum, or one for each stage, which keeps or recomputes the scores."""


@record
class AttentionSchedule:
    rows: int
    positions: int
    passes: Passes
    warps: int = 0
    stages: int = 0
    maps_tensors: bool = False
    peels: bool = False
    """Whether blocks that need no mask get a loop of their own. On a CPU that gains too little."""


def _in_caches(a: Attention, target: VectorTarget, fallback: Passes) -> Iterator[AttentionSchedule]:
    """Rows are the lanes of a panel, so that the positions' factors need no packing."""
    length, width = a.positions[-1].extent, panel_width(target, F32)
    can_keep = len(a.positions) == 1 and any(total.stage for total in a.totals)
    for rows in (max(width, 32), 2 * max(width, 32)):
        step = block_sizes([length], max(target.l1_bytes * 2 // 3 // (4 * rows), 64))[1]
        fits = 4 * rows * length <= 4 * target.cached_bytes
        choices: list[Passes] = ["keeping", fallback] if can_keep and fits else [fallback]
        for passes in choices:
            yield AttentionSchedule(min(rows, a.row.extent), step, passes)


def _is_narrow(a: Attention) -> bool:
    pairs = [(x.of_row, x.of_position) for x in a.products]
    pairs += [(x.summand, x.factor) for x in a.totals if x.factor]
    return all(as_stored(*pair)[0].dtype.itemsize == 2 for pair in pairs)


def _in_registers(a: Attention, target: TileTarget, passes: Passes) -> Iterator[AttentionSchedule]:
    """Tiles that leave a block of threads room for all its sums. Each 16 rows take a warp."""
    depth = max(tensor_size(product.depth.extent) for product in a.products)
    width = sum(tensor_size(volume(total.features)) for total in a.totals if total.factor)
    if _is_narrow(a) and depth <= 128 and width <= 256:
        # Deep blocks would fill shared memory for 64 rows, so twice as many share them.
        rows = (64, 128) if depth <= 64 else (128, 64)
        sizes = (a.positions[-1].extent, *(product.depth.extent for product in a.products))
        # Two wide sums leave no registers for the masks of partial tiles.
        step = 32 if width > 128 and any(size % 64 for size in sizes) else 64
        shapes = [(n, step, n // 16, stages) for stages in (3, 2) for n in rows]
    else:
        is_narrow = as_stored(a.products[0].of_row, a.products[0].of_position)[0].dtype.bits == 16
        height = 64 if is_narrow or max(depth, width) <= 64 else 32
        step = 16 if width > 128 else 32
        warps = 4 if width <= (256 if is_narrow else 128) else 8
        shapes = [(height, step, warps, 2), (height, 16, warps, 2), (height // 2, step, warps, 2)]
        shapes += [(2 * height, step, 2 * warps, 2)] * is_narrow
    maps = target.has_tensor_maps and _is_narrow(a)
    for height, length, warps, stages in dict.fromkeys(shapes):
        block = min(height, a.row.extent), min(length, a.positions[-1].extent)
        yield AttentionSchedule(*block, passes, warps, stages, maps, peels=True)


def schedules(a: Attention) -> Iterator[AttentionSchedule]:
    passes: Passes = "one" if find_softmax(a) else "recomputing"
    if isinstance(a.target, VectorTarget):
        return _in_caches(a, a.target, passes)
    assert isinstance(a.target, TileTarget)
    return _in_registers(a, a.target, passes)
