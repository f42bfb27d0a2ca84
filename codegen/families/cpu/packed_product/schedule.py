"""Chooses a packed product's orientation, its tile in registers and its blocks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.cost.model import compute_seconds, memory_seconds
from jax_kiln.codegen.cost.programs import tile_step_cycles
from jax_kiln.codegen.families.cpu.packed_product.pairs import in_lanes
from jax_kiln.codegen.kernel.blocks import block_sizes
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.values import Load, only, reachable, stride, volume
from jax_kiln.codegen.schedule.products import Product, find_product
from jax_kiln.codegen.schedule.tasks import SECONDS_PER_TASK
from jax_kiln.codegen.target import CYCLES_PER_SECOND, Target, VectorTarget
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_ROWS_PER_BLOCK = 264
_COLUMNS_PER_BLOCK = 1024
_WANTED_TASKS = 8
_SMALL_BLOCK = 128 * 128  # Halving it costs more in packing than spare tasks are worth.
_DEEPEST_BLOCK = 384
_FAR_BYTES = 1024


class Packed(NamedTuple):
    product: Product
    target: VectorTarget
    may_divide: bool = True


@record
class PackedSchedule:
    columns: Value
    """The axis that vectors run along."""
    rows: int
    vectors: int
    """The size of the tile in registers. Its width is that of a panel."""
    block_rows: int
    block_panels: int
    block_depth: int
    is_parallel: bool


def enough_tasks(target: VectorTarget) -> int:
    """Only the blocks of the depth decide the order of sums, so this may follow the threads."""
    return max(_WANTED_TASKS, 2 * target.threads)


def panel_width(target: VectorTarget, dtype: DType) -> int:
    """The columns of the tile that suits a wide product."""
    return target.lanes_of(dtype) * _vector_counts(target)[0]


def _vector_counts(target: VectorTarget) -> tuple[int, ...]:
    """How many vectors wide a tile may be, the best first."""
    return (2, 4, 3, 1) if target.registers == 16 else (4, 3, 2, 1)


def oriented(product: Product, columns: Value) -> Product:
    """With `columns` as the last of its `n` axes."""
    p = product if columns in product.n else product.swapped()
    return p._replace(n=(*(axis for axis in p.n if axis is not columns), columns))


def _moving_cost(value: Value, axis: Value) -> float:
    """Cycles for each element to read `value` along `axis`."""
    loads = [x for x in only(Load, reachable([value])) if x.free & axis.free]
    # Under a mask, strided elements cannot pass through a transposed square.
    return 0.1 + sum(0.1 if stride(x.offset, axis) == 1 else 3 if x.mask else 0.7 for x in loads)


def _is_evenly_spaced(value: Value, axes: Index) -> bool:
    """Whether `value` is in memory, where one stride leads through all of `axes`."""
    if not isinstance(value, Load):
        return False
    steps = [stride(value.offset, axis) or 0 for axis in axes]
    return all(steps[n - 1] == steps[n] * axes[n].extent for n in range(1, len(axes)))


def _jumps_through_memory(value: Value, axis: Value, target: VectorTarget) -> bool:
    """Whether each step of `axis` goes to another page of an array that is not in the cache."""
    return any(
        abs(stride(x.offset, axis) or 0) * x.dtype.itemsize >= _FAR_BYTES
        and (x.offset.high - x.offset.low) * x.dtype.itemsize > target.cached_bytes
        for x in only(Load, reachable([value]))
    )


def _tile_shapes(p: Product, target: VectorTarget) -> list[tuple[float, int, int]]:
    """(cycles for each row and step of k, rows, vectors) of tiles in registers, the best first."""
    m, lanes, shapes = volume(p.m), target.lanes_of(p.a.dtype), []
    for vectors in _vector_counts(target):
        tiles = ceil_div(m, min(target.tile_rows(vectors, p.precision), 12))
        rows = ceil_div(m, tiles)
        cycles = tile_step_cycles(rows, vectors)
        shapes.append((cycles / rows * ceil_div(p.n[-1].extent, vectors * lanes), rows, vectors))
    return sorted(shapes, key=lambda shape: round(shape[0], 2))


def _cycles(p: Product, target: VectorTarget) -> float:
    m, n, k, axis = volume(p.m), volume(p.n), volume(p.k), p.n[-1]
    multiplying = _tile_shapes(p, target)[0][0] * m * k * n / axis.extent
    is_panel = axis.extent <= 4 * target.lanes_of(p.a.dtype)
    right = 0 if is_panel and _is_evenly_spaced(p.b, (*p.k, axis)) else _moving_cost(p.b, axis)
    left = 0 if _is_evenly_spaced(p.a, p.m) else 0.2
    left += 0.3 * _jumps_through_memory(p.a, p.k[-1], target)  # Only `b` is prefetched.
    packing = n * k * right * ceil_div(m, _ROWS_PER_BLOCK)
    packing += m * k * left * ceil_div(n, _COLUMNS_PER_BLOCK)
    storing = sum(0.1 if stride(store.offset, axis) == 1 else 1 for store in p.nest.stores)
    return multiplying + packing + m * n * storing


def _wanted_tasks(p: Product, target: VectorTarget) -> float:
    points = volume(p.nest.grid)
    seconds = volume(p.batch) * _cycles(p, target) / CYCLES_PER_SECOND
    seconds += compute_seconds(target, points * sum(map(is_arithmetic, p.nest.values)))
    moved = sum(volume((*p.batch, *x, *y)) for x, y in ((p.m, p.k), (p.k, p.n), (p.m, p.n)))
    seconds += memory_seconds(target, moved * p.a.dtype.itemsize)
    return min(enough_tasks(target), seconds / SECONDS_PER_TASK)


def _schedule(
    p: Product, target: VectorTarget, wanted: float, rows: int, vectors: int, scale: int
) -> PackedSchedule:
    """Blocks start at `scale` times their usual size, and shrink until there are enough tasks."""
    lanes, last = target.lanes_of(p.a.dtype), p.n[-1]
    width = min(lanes * vectors, last.extent)
    down = [axis.extent for axis in p.m]
    across = [*(axis.extent for axis in p.n[:-1]), ceil_div(last.extent, width)]
    has_large_cache = target.cached_bytes >= 1 << 20
    # Each block of rows packs all of `b` again, which from memory takes a twentieth of its time.
    is_huge = has_large_cache and min(volume(p.m), volume(p.n)) > _COLUMNS_PER_BLOCK
    row_limit = scale * _ROWS_PER_BLOCK * (2 if is_huge else 1)
    panel_limit = scale * max(1, _COLUMNS_PER_BLOCK // width)
    while True:
        (row_blocks, m), (column_blocks, panels) = map(
            block_sizes, (down, across), (row_limit, panel_limit)
        )
        tasks = volume(p.batch) * row_blocks * column_blocks
        if tasks >= wanted and (tasks % 2 == 0 or tasks > _WANTED_TASKS or wanted < 2):
            break
        is_even = tasks > _WANTED_TASKS and tasks % target.threads == 0
        if is_even and m * panels * width <= _SMALL_BLOCK:
            break
        if panels > 1 and (panels * width >= m or m < 4 * rows):
            panel_limit = math.ceil(panels / 2)
        elif m >= 4 * rows:
            row_limit = math.ceil(m / 2)
        else:
            break
    # A panel of `b` stays in the first-level cache while the rows of `a` stream past it.
    fitting = target.l1_bytes * 2 // 3 // (lanes * vectors * p.a.dtype.itemsize)
    # With many rows, a large second-level cache feeds it as well, and sums are stored less often.
    is_tall = has_large_cache and volume(p.m) >= _ROWS_PER_BLOCK
    least = _DEEPEST_BLOCK if is_huge else 256 if is_tall else 128
    depth, rows = min(max(fitting, least), _DEEPEST_BLOCK), ceil_div(m, ceil_div(m, rows))
    return PackedSchedule(last, rows, vectors, row_limit, panel_limit, depth, wanted >= 2)


def match(nest: Nest, target: Target) -> Packed | None:
    if isinstance(target, VectorTarget) and (product := find_product(nest)):
        return Packed(in_lanes(product, target), target)
    return None


def schedules(packed: Packed) -> Iterator[PackedSchedule]:
    product, target, may_divide = packed
    candidates = (oriented(product, axis) for axis in (*product.n[::-1], *product.m[::-1]))
    p = min(candidates, key=lambda each: _cycles(each, target))
    wanted = _wanted_tasks(p, target) if may_divide else 1
    for scale in (1, 2):
        for _, rows, vectors in _tile_shapes(p, target)[:2]:
            yield _schedule(p, target, wanted, rows, vectors, scale)
