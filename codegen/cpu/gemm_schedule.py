"""How a matrix product is cut into blocks for the caches and tiles for the registers."""

import dataclasses
import math
from typing import NamedTuple

from jax_kiln.codegen.cost.model import compute_seconds, memory_seconds
from jax_kiln.codegen.cpu.schedule import SECONDS_PER_TASK
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.kernel.ir import Nest, mask_of, reachable, stride, varying, volume
from jax_kiln.codegen.kernel.products import Product
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ops.movement import flatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div

_ROWS_PER_BLOCK = 264
_COLUMNS_PER_BLOCK = 1024
_WANTED_TASKS = 8
_DEEPEST_BLOCK = 384


def enough_tasks(target: CpuTarget) -> int:
    """Only the blocks of the depth decide the order of sums, so this may follow the threads."""
    return max(_WANTED_TASKS, 2 * target.threads)


def panel_width(target: CpuTarget, dtype: DType) -> int:
    """The columns of the tile that suits a wide product."""
    return target.lanes_of(dtype) * _vector_counts(target)[0]


def _vector_counts(target: CpuTarget) -> tuple[int, ...]:
    """How many vectors wide a tile may be, the best first."""
    return (2, 4, 3, 1) if target.registers == 16 else (4, 3, 2, 1)


class Blocks(NamedTuple):
    """Some axes cut into equal boxes. The last box steps back to overlap the one before."""

    positions: dict[Value, Value]
    """Each old axis that was cut, in terms of the new ones."""
    outer: Index
    inner: Index
    overlap: Value
    """How many of this box's first elements the box before it has covered."""

    @property
    def size(self) -> int:
        return volume(self.inner)

    def flat(self) -> Value:
        extents = [axis.extent for axis in self.inner]
        return flatten_index(builder_of(self.overlap), self.inner, extents)

    def uniform_stride(self, offset: Value) -> int | None:
        """The step of `offset` from each element of a box to the next, if it is always the same."""
        step = stride(offset, self.inner[-1]) if self.inner else 0
        if step is None:
            return None
        rest = builder_of(offset).combine((offset, 1), (self.flat(), -step))
        return None if rest.free & mask_of(self.inner) else step


def cut(axes: Index, zero: Value, limit: int) -> Blocks:
    """Boxes of at most `limit` elements: the last axes whole, and a part of the one before them."""
    b, whole = builder_of(zero), len(axes)
    while whole and volume(axes[whole - 1 :]) <= limit:
        whole -= 1
    room = limit // volume(axes[whole:])
    if whole == 0 or room == 1:
        return Blocks({}, axes[:whole], axes[whole:], zero)
    axis = axes[whole - 1]
    fewest = ceil_div(axis.extent, room)
    even = (n for n in range(fewest, fewest + fewest // 2 + 2) if axis.extent % n == 0)
    count = next(even, fewest)
    piece = ceil_div(axis.extent, count)
    block, within = b.new_axis(ceil_div(axis.extent, piece)), b.new_axis(piece)
    start = b.cap(block * piece, axis.extent - piece)
    inner = varying((within, *axes[whole:]))
    overlap = (block * piece - start) * volume(axes[whole:])
    return Blocks({axis: start + within}, (*axes[: whole - 1], block), inner, overlap)


@dataclasses.dataclass
class GemmSchedule:
    product: Product
    """Oriented so that vectors run along the last of its `n` axes."""
    lanes: int
    rows: int
    vectors: int
    m: Blocks
    panels: Blocks
    """Of the `n` axes, with the last one counted in panels of `vectors` vectors."""
    k: Blocks
    panel: Value
    lane: Value
    """The position within a panel."""
    column: Value
    """The last `n` axis, in terms of panel and lane."""
    is_parallel: bool


def _moving_cost(value: Value, axis: Value) -> float:
    """Cycles for each element to read `value` along `axis`."""
    loads = [x for x in reachable([value]) if x.op == "load" and x.free & axis.free]
    return 0.1 + sum(0.1 if stride(x.args[0], axis) == 1 else 0.7 for x in loads)


def _is_evenly_spaced(value: Value, axes: Index) -> bool:
    """Whether `value` is in memory, where one stride leads through all of `axes`."""
    if value.op != "load":
        return False
    steps = [stride(value.args[0], axis) or 0 for axis in axes]
    return all(steps[n - 1] == steps[n] * axes[n].extent for n in range(1, len(axes)))


def _tile_shape(target: CpuTarget, lanes: int, m: int, columns: int) -> tuple[float, int, int]:
    """(cycles for each row and step of k, rows, vectors) of the best tile in registers."""
    shapes = []
    for vectors in _vector_counts(target):
        tiles = ceil_div(m, min((target.registers - vectors - 1) // vectors, 12))
        rows = ceil_div(m, tiles)
        # Two multiply-adds and two loads a cycle, and four cycles until a sum can be added to.
        cycles = max(rows * vectors / 2, (rows + vectors) / 2 + 0.25, 4.5)
        shapes.append((cycles / rows * ceil_div(columns, vectors * lanes), rows, vectors))
    return sorted(shapes, key=lambda shape: round(shape[0], 2))[target.variant % 2]


def _oriented(nest: Nest, product: Product, target: CpuTarget) -> Product:
    lanes = target.lanes_of(product.a.dtype)

    def cycles(p: Product) -> float:
        m, n, k, axis = volume(p.m), volume(p.n), volume(p.k), p.n[-1]
        multiplying = _tile_shape(target, lanes, m, axis.extent)[0] * m * k * n / axis.extent
        is_panel = axis.extent <= 4 * lanes and _is_evenly_spaced(p.b, (*p.k, axis))
        right = 0 if is_panel else _moving_cost(p.b, axis)
        left = 0 if _is_evenly_spaced(p.a, p.m) else 0.2
        packing = n * k * right * ceil_div(m, _ROWS_PER_BLOCK)
        packing += m * k * left * ceil_div(n, _COLUMNS_PER_BLOCK)
        storing = sum(0.1 if stride(store.offset, axis) == 1 else 1 for store in nest.stores)
        return multiplying + packing + m * n * storing

    candidates = [
        each._replace(n=(*(other for other in each.n if other is not axis), axis))
        for each in (product, product.swapped())
        for axis in reversed(each.n)
    ]
    return min(candidates, key=cycles)


def schedule_gemm(
    nest: Nest, product: Product, target: CpuTarget, may_divide: bool
) -> GemmSchedule:
    p = _oriented(nest, product, target)
    b, dtype, last = builder_of(p.a), p.a.dtype, p.n[-1]
    zero, lanes = b.index(0), target.lanes_of(dtype)
    _, rows, vectors = _tile_shape(target, lanes, volume(p.m), last.extent)
    width = min(lanes * vectors, last.extent)
    panel, lane = b.new_axis(ceil_div(last.extent, width)), b.new_axis(width)
    column = b.cap(panel * width, last.extent - width) + lane
    panel_axes = varying((*p.n[:-1], panel))

    seconds = 2 * volume((*nest.grid, *p.k)) / target.matrix_flops_per_second
    seconds += compute_seconds(target, volume(nest.grid) * sum(map(is_arithmetic, nest.values())))
    moved = sum(volume((*p.batch, *x, *y)) for x, y in ((p.m, p.k), (p.k, p.n), (p.m, p.n)))
    seconds += memory_seconds(target, moved * dtype.itemsize)
    wanted = min(enough_tasks(target), seconds / (2 * SECONDS_PER_TASK)) if may_divide else 1
    row_limit, panel_limit = _ROWS_PER_BLOCK, max(1, _COLUMNS_PER_BLOCK // width)
    if target.variant >= 2:
        row_limit, panel_limit = 2 * row_limit, 2 * panel_limit
    while True:
        m, panels = cut(p.m, zero, row_limit), cut(panel_axes, zero, panel_limit)
        tasks = volume((*p.batch, *m.outer, *panels.outer))
        if tasks >= wanted and (tasks % 2 == 0 or tasks > _WANTED_TASKS or wanted < 2):
            break
        if panels.size > 1 and (panels.size * width >= m.size or m.size < 4 * rows):
            panel_limit = math.ceil(panels.size / 2)
        elif m.size >= 4 * rows:
            row_limit = math.ceil(m.size / 2)
        else:
            break
    rows = ceil_div(m.size, ceil_div(m.size, rows))
    # A panel of `b` stays in the first-level cache while the rows of `a` stream past it.
    fitting = target.l1_bytes * 2 // 3 // (lanes * vectors * dtype.itemsize)
    k = cut(p.k, zero, min(max(fitting, 128), _DEEPEST_BLOCK))
    return GemmSchedule(p, lanes, rows, vectors, m, panels, k, panel, lane, column, wanted >= 2)
