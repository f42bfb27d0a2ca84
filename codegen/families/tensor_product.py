"""Matrix products and convolutions on a GPU's tensor cores. A block of threads has one tile."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.families.products import Product, find_product
from jax_kiln.codegen.families.thread_tiles import add_nest
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Convert, Load, Reduce, only, reachable, varying, volume
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import SMALLEST_TENSOR, Block, If, Matmul, tensor_size
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.dtypes import F32, PRED, S8, S32, DType
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div

_ROWS_OF_TILES_TOGETHER = 8  # Neighbouring blocks then share both factors in the L2 cache.
_SHAPES = [(128, 256), (128, 128), (128, 64), (64, 64), (64, 32), (32, 32)]
_WARP_GROUP_ROWS = 64  # With fewer, an sm_90 falls back on the slower instructions of sm_80.
_FEWEST_DEPTH_BYTES = 32
_PLAIN_WORK, _LIGHT_WORK = 9, 50  # Operations that leave room for the largest tile, and the next.


class TensorProduct(NamedTuple):
    product: Product
    target: TileTarget


@dataclasses.dataclass(frozen=True)
class TensorSchedule:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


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
    is_flat = volume(product.m) < min(_WARP_GROUP_ROWS, volume(product.n))
    return TensorProduct(product.swapped() if is_flat else product, target)


def _shapes_that_fit(dtype: DType, work: int) -> list[tuple[int, int]]:
    """Of `_SHAPES`, those whose sums leave enough registers for the other `work`."""
    # Sums of 8-bit floats take twice the registers, as each step's are added apart.
    has_room = dtype.itemsize == 2 or dtype is S8
    if work <= _PLAIN_WORK:
        return _SHAPES if has_room else _SHAPES[1:]
    return _SHAPES[1:] if has_room and work <= _LIGHT_WORK else _SHAPES[2:]


def schedules(tensor: TensorProduct) -> Iterator[TensorSchedule]:
    """First the largest tile that gives every multiprocessor work, and fits in its registers."""
    p, target = tensor
    (batch, m, n, k), itemsize = map(volume, (p.batch, p.m, p.n, p.k)), p.a.dtype.itemsize
    # Whatever fills a tile takes registers, in the factors or in the epilogue.
    values = {*reachable([p.a, p.b]), *p.nest.regions.main.values}
    work = sum(bool(x.free) and (is_arithmetic(x) or isinstance(x, Load)) for x in values)
    is_plain = work <= _PLAIN_WORK
    uses_tensor_cores = itemsize <= 2 or p.precision != "highest"
    fewest_rows = _WARP_GROUP_ROWS if itemsize <= 2 else SMALLEST_TENSOR
    for rows, columns in _shapes_that_fit(p.a.dtype, work) if uses_tensor_cores else _SHAPES[3:]:
        rows, columns = max(min(tensor_size(m), rows), fewest_rows), min(tensor_size(n), columns)
        if batch * ceil_div(m, rows) * ceil_div(n, columns) >= 0.9 * target.multiprocessors:
            break
    is_wide = columns >= rows or rows == fewest_rows
    halved = (rows, max(columns // 2, SMALLEST_TENSOR)) if is_wide else (rows // 2, columns)
    depth = min(tensor_size(k), 128 // itemsize if uses_tensor_cores else SMALLEST_TENSOR)
    depth = max(depth, _FEWEST_DEPTH_BYTES // itemsize)
    for most_stages in (4, 3):
        for height, width in ((rows, columns), halved):
            fitting = target.shared_bytes // ((height + width) * depth * itemsize)
            stages = max(min(most_stages, ceil_div(k, depth), fitting), 1)
            warps = 8 if height * width >= (128 * 128 if is_plain else 128 * 64) else 4
            yield TensorSchedule(height, width, depth, warps, stages)


class _Side(NamedTuple):
    """Some axes as one, cut into blocks. The last block may hang over the end."""

    within: Value
    positions: dict[Value, Value]
    is_inside: Value


def _side(axes: Index, block: Value, size: int) -> _Side:
    b = builder_of(block)
    within = b.new_axis(size)
    flat = block * size + within
    index = unflatten_index(flat, [axis.extent for axis in axes])
    return _Side(within, dict(zip(axes, index, strict=True)), b.within(flat, volume(axes)))


def _guarded(value: Value, sides: list[_Side]) -> Value:
    """A load reads nothing where a block hangs over."""
    if not isinstance(value, Load) or value.buffer < 0:
        return value
    b = builder_of(value)
    mask = value.mask or b.constant(True, PRED)
    for side in sides:
        if value.free & side.within.free:
            mask &= side.is_inside
    return b.load(value.buffer, value.dtype, value.offset, mask, value.pinned)


def _factor(value: Value, free: _Side, depth: _Side) -> Value:
    """With zeros beyond the end of the depth. A load has them anyway."""
    positions, sides = free.positions | depth.positions, [free, depth]
    (x,) = substitute([value], positions, rule=lambda each: _guarded(each, sides))
    return x if isinstance(x, Load) and x.free & depth.within.free else depth.is_inside.where(x, 0)


def build(tensor: TensorProduct, s: TensorSchedule, p: ProgramBuilder) -> None:
    product, b = tensor.product, builder_of(tensor.product.a)
    down, across = ceil_div(volume(product.m), s.rows), ceil_div(volume(product.n), s.columns)
    groups = ceil_div(down, _ROWS_OF_TILES_TOGETHER) if across > 1 else down
    together = ceil_div(down, groups)
    group, column, member = map(b.new_axis, (groups, across, together))
    step = b.new_axis(ceil_div(volume(product.k), s.depth))
    m = _side(product.m, group * together + member, s.rows)
    n, k = _side(product.n, column, s.columns), _side(product.k, step, s.depth)
    grid, rows, dtype = (m.within, n.within), Block(m.within, s.rows), product.result.dtype
    offset = m.within * s.columns + n.within
    sums = b.node(Load, dtype, (offset,), p.local(dtype, s.rows * s.columns), ())
    replacements = m.positions | n.positions | {product.result: sums}
    epilogue = substitute_nest(product.nest, replacements, rule=lambda x: _guarded(x, [m, n]))
    stores = []
    for store in epilogue.stores:
        mask = (store.mask or b.constant(True, PRED)) & m.is_inside & n.is_inside
        stores.append(store._replace(mask=mask if mask.args else None))
    left, right = _factor(product.a, m, k), _factor(product.b, n, k)
    adds, zero = b.constant(True, PRED), b.index(0)
    axes = (m.within,), n.within, (k.within,)
    p.program.warps, p.program.stages = s.warps, s.stages
    with p.inside([]) as tile:
        add_nest(p, Nest(grid, [Store(sums.buffer, offset, (sums.like(0),))]), rows)
        with p.loops((step,)):
            p.add(Matmul(sums, left, right, *axes, adds, zero, product.precision))
        add_nest(p, Nest(grid, stores), rows)
    has_rows = b.within(group * together + member, down)
    with p.parallel(varying((*product.batch, group, column, member))):
        p.extend([If(has_rows, tile, [])] if has_rows.args else tile)
