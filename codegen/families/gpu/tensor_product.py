"""Matrix products and convolutions on a GPU's tensor cores. A block of threads has one tile."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.cost.tensor_tiles import (
    WARP_GROUP_ROWS,
    Factors,
    Tile,
    ranked_tiles,
    resident_blocks,
)
from jax_kiln.codegen.families.gpu.thread_tiles import add_nest
from jax_kiln.codegen.kernel.builder import ValueBuilder
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Convert, Load, Reduce, only, reachable, varying, volume
from jax_kiln.codegen.kernel.windows import find_window
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import SMALLEST_TENSOR, Block, Matmul
from jax_kiln.codegen.schedule.products import Product, find_product
from jax_kiln.codegen.schedule.thread_blocks import Side, in_block, stores_in_block
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.dtypes import F32, PRED, S8, S32, DType
from jax_kiln.hlo.ops.contraction import MatrixSizes
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div
from jax_kiln.support.records import record

_ROWS_OF_TILES_TOGETHER = 16  # Neighbouring blocks then share both factors in the L2 cache.
_PLAIN_WORK, _LIGHT_WORK = 9, 50  # Operations that leave room for the largest tile, and the next.
_DEEPEST_PERSISTENT = 32  # Steps. With more, staying gains 3% at most, so it is left to the tuner.
_SHORTEST_MAPPED_SECONDS = 10e-6  # Fetching a tensor map delays a kernel's first load.


class TensorProduct(NamedTuple):
    product: Product
    target: TileTarget


@record
class TensorSchedule:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    maps_tensors: bool = False
    persistent_blocks: int = 0


def as_stored(a: Value, b: Value) -> tuple[Value, Value]:
    """Tensor cores multiply 16-bit floats exactly, so widening them first would only be slower."""
    if isinstance(a, Convert) and isinstance(b, Convert) and a.args[0].dtype is b.args[0].dtype:
        if a.args[0].dtype in builder_of(a).native_floats:
            return a.args[0], b.args[0]
    return a, b


def _as_byte(x: Value, target: TileTarget) -> Value | None:
    """The 8-bit number that `x` is the widening of."""
    narrow = (y for y in reachable([x]) if y.dtype.itemsize == 1 and y.dtype in target.factor_types)
    return next(
        (y for y in narrow if y.dtype.is_float == x.dtype.is_float and y.to(x.dtype) is x), None
    )


def precision_for(asked: str, dtype: DType, depth: int) -> str:
    """A single step gains nothing from TF32."""
    return asked if dtype is F32 and depth > SMALLEST_TENSOR else "highest"


def match(nest: Nest, target: Target) -> TensorProduct | None:
    product = find_product(nest) if len(only(Reduce, nest.values)) == 1 else None
    if product is None or not isinstance(target, TileTarget):
        return None
    a, b = as_stored(product.a, product.b)
    if a.dtype in (F32, S32) and (x := _as_byte(a, target)) and (y := _as_byte(b, target)):
        a, b = x, y
    if a.dtype.is_integer and a.dtype is not S8:
        return None
    precision = precision_for(product.precision, a.dtype, volume(product.k))
    product = product._replace(a=a, b=b, precision=precision)
    is_flat = volume(product.m) < min(WARP_GROUP_ROWS, volume(product.n))
    return TensorProduct(product.swapped() if is_flat else product, target)


def _factor(value: Value, free: Side, depth: Side) -> Value:
    """With zeros beyond the end of the depth. A load has them anyway."""
    (x,) = in_block([value], free, depth)
    return x if isinstance(x, Load) and x.free & depth.within.free else depth.is_inside.where(x, 0)


def _tile_order(b: ValueBuilder, down: int, across: int) -> tuple[Index, Value, Value]:
    """The tasks' axes, and the row and column of each one's tile. Bands of rows go together."""
    most = _ROWS_OF_TILES_TOGETHER if across > 1 else 1
    height = next((n for n in range(min(most, down), most // 4, -1) if down % n == 0), most)
    if down % height == 0 or down < height:
        band, column, member = axes = tuple(
            map(b.new_axis, (ceil_div(down, height), across, min(height, down)))
        )
        return axes, band * height + member, column
    number, last = b.new_axis(down * across), down % height
    band, within = number // (height * across), number % (height * across)
    is_whole = b.within(band, down // height)
    row = (band * height).to(S32) + is_whole.where(
        (within % height).to(S32), (within % last).to(S32)
    )
    column = is_whole.where((within // height).to(S32), (within // last).to(S32))
    return (number,), b.to_index(row, 0, down - 1), b.to_index(column, 0, across - 1)


class _Tiled:
    """A product in terms of a task's axes, its step along the depth, and places in a tile."""

    def __init__(self, product: Product, tile: Tile | TensorSchedule) -> None:
        b, sides = builder_of(product.a), ((product.m, tile.rows), (product.n, tile.columns))
        axes, row, column = _tile_order(b, *(ceil_div(volume(x), size) for x, size in sides))
        self.tasks = varying((*product.batch, *axes))
        self.step = b.new_axis(ceil_div(volume(product.k), tile.depth))
        self.m, self.n = (
            Side.of(product.m, row, tile.rows),
            Side.of(product.n, column, tile.columns),
        )
        self.k = Side.of(product.k, self.step, tile.depth)
        self.left, self.right = (
            _factor(product.a, self.m, self.k),
            _factor(product.b, self.n, self.k),
        )

    def has_windows(self) -> bool:
        pairs = (self.left, self.m), (self.right, self.n)
        return all(find_window(x, side.within, self.k.within) for x, side in pairs)


def _factors(p: Product) -> Factors:
    # Whatever fills a tile takes registers, in the factors or in the epilogue.
    values = {*reachable([p.a, p.b]), *p.nest.regions.main.values}
    work = sum(bool(x.free) and (is_arithmetic(x) or isinstance(x, Load)) for x in values)
    copies = 1 if work <= _PLAIN_WORK else 2 if work <= _LIGHT_WORK else 4
    sizes = MatrixSizes(*map(volume, (p.batch, p.m, p.n, p.k)))
    return Factors.of(sizes, p.a.dtype, p.precision, copies)


def schedules(tensor: TensorProduct) -> Iterator[TensorSchedule]:
    """A block that has a multiprocessor to itself stays, to load a tile as it stores the last."""
    (p, target), factors = tensor, _factors(tensor.product)
    for tile, seconds in ranked_tiles(target, factors).items():
        is_long = seconds >= _SHORTEST_MAPPED_SECONDS and tile.rows >= WARP_GROUP_ROWS
        may_map = is_long and target.has_tensor_maps and factors.uses_tensor_cores
        maps = may_map and _Tiled(p, tile).has_windows()
        is_alone = resident_blocks(target, factors, tile) == 1 and p.a.dtype.itemsize > 1
        counts = [0]
        if maps and is_alone and factors.tasks(tile) > target.multiprocessors:
            is_deep = factors.sizes.k > _DEEPEST_PERSISTENT * tile.depth
            counts = [0, target.multiprocessors] if is_deep else [target.multiprocessors]
        yield from (TensorSchedule(*tile, maps, blocks) for blocks in counts)


def build(tensor: TensorProduct, s: TensorSchedule, p: ProgramBuilder) -> None:
    product, b, t = tensor.product, builder_of(tensor.product.a), _Tiled(tensor.product, s)
    m, n = t.m, t.n
    grid, rows, dtype = (m.within, n.within), Block(m.within, s.rows), product.result.dtype
    offset = m.within * s.columns + n.within
    sums = b.node(Load, dtype, (offset,), p.local(dtype, s.rows * s.columns), ())
    stores = stores_in_block(product.nest, {product.result: sums}, m, n)
    adds, zero = b.constant(True, PRED), b.index(0)
    axes = (m.within,), n.within, (t.k.within,)
    p.program.warps, p.program.stages = s.warps, s.stages
    p.program.maps_tensors, p.program.persistent_blocks = s.maps_tensors, s.persistent_blocks
    with p.parallel(t.tasks):
        add_nest(p, Nest(grid, [Store(sums.buffer, offset, (sums.like(0),))]), rows)
        with p.loops((t.step,)):
            p.add(Matmul(sums, t.left, t.right, *axes, adds, zero, product.precision))
        add_nest(p, Nest(grid, stores), rows)
