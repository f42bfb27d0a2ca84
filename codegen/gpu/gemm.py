"""Emits a matrix product, or a convolution as one, for the tensor cores."""

from typing import NamedTuple

from jax_kiln.codegen.gpu import primitives
from jax_kiln.codegen.gpu.nests import Body
from jax_kiln.codegen.gpu.schedule import Block
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.gpu.tiles import TileEmitter
from jax_kiln.codegen.kernel.ir import (
    Nest,
    needs_wide_indices,
    reachable,
    reads_what_it_writes,
    volume,
)
from jax_kiln.codegen.kernel.products import Product
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.hlo.dtypes import F32, DType
from jax_kiln.hlo.ops.movement import unflatten_index
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div, power_of_two_above

_ROWS_OF_TILES_TOGETHER = 8  # Neighbouring blocks then share both factors in the L2 cache.
SMALLEST_TILE = 16  # Tensor cores take no smaller tile.


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


def tile_size(extent: int, most: int = 1 << 30) -> int:
    return max(min(power_of_two_above(extent), most), SMALLEST_TILE)


def _choose_tile(
    p: Product, dtype: DType, uses_tensor_cores: bool, is_plain: bool, target: GpuTarget
) -> Tile:
    """The largest tile that still gives every multiprocessor work, and fits in its registers."""
    batch, m, n, k = map(volume, (p.batch, p.m, p.n, p.k))
    shapes = [(128, 256), (128, 128), (128, 64), (64, 64), (64, 32), (32, 32)]
    if not uses_tensor_cores:
        largest = (64, 64)
    elif not is_plain:
        largest = (128, 64)
    else:
        largest = (128, 256) if dtype.itemsize == 2 else (128, 128)
    for rows, columns in shapes[shapes.index(largest) :]:
        rows, columns = tile_size(m, rows), tile_size(n, columns)
        if batch * ceil_div(m, rows) * ceil_div(n, columns) >= 0.9 * target.multiprocessors:
            break
    if target.variant % 2 and columns >= rows:
        columns = max(columns // 2, SMALLEST_TILE)
    elif target.variant % 2:
        rows //= 2
    depth = tile_size(k, 128 // dtype.itemsize if uses_tensor_cores else 16)
    fitting = target.shared_bytes // ((rows + columns) * depth * dtype.itemsize) - 1
    stages = min(4 - target.variant // 2, ceil_div(k, depth), fitting)
    warps = 8 if rows * columns >= (128 * 128 if is_plain else 128 * 64) else 4
    return Tile(rows, columns, depth, warps, max(stages, 1))


def flattened(axes: Index) -> tuple[Value, dict[Value, Value]]:
    flat = builder_of(axes[0]).new_axis(volume(axes))
    return flat, dict(zip(axes, unflatten_index(flat, [axis.extent for axis in axes]), strict=True))


def as_stored(a: Value, b: Value) -> tuple[Value, Value]:
    """Tensor cores multiply 16-bit floats exactly, so widening them first would only be slower."""
    if a.op == b.op == "convert" and a.args[0].dtype is b.args[0].dtype:
        if a.args[0].dtype in builder_of(a).native_floats:
            return a.args[0], b.args[0]
    return a, b


def factor(e: TileEmitter, value: Value, depth: Value, shape: list[int]) -> str:
    """A whole tile, with zeros beyond the end of the axis that is summed over."""
    name, valid = e.value(value), e.validity(depth.free)
    if valid and not (value.op == "load" and value.free & depth.free):  # Loads give 0 anyway.
        name = f"tl.where({valid[0]}, {name}, 0)"
    return e.assign(e.broadcast(name, shape))


def _bind_tiles(e: TileEmitter, batch: Index, rows: Block, columns: Block) -> int:
    program = e.assign(f"program.to({e.index_type})")
    blocks = {rows.axis: rows, columns.axis: columns}
    down, across = (ceil_div(block.axis.extent, block.size) for block in (rows, columns))
    together = _ROWS_OF_TILES_TOGETHER
    if down % together == 0 and across > 1:
        group, inner = f"{program} // {together * across}", f"{program} % {together * across}"
        row = f"{group} * {together} + {inner} % {together}"
        program = e.assign(f"({row}) * {across} + {inner} // {together}")
    return e.spread_over_programs(program, (*batch, rows.axis, columns.axis), blocks)


def emit_gemm(nest: Nest, p: Product, target: GpuTarget, prefix: str) -> Body:
    (m, rows), (n, columns), (ka, a_depth), (kb, b_depth) = map(flattened, (p.m, p.n, p.k, p.k))
    a, b = as_stored(p.a, p.b)
    (a,), (b,) = substitute([a], rows | a_depth), substitute([b], columns | b_depth)
    total = builder_of(m).node("formal", p.result.dtype, (m, n), "product")
    stores = substitute_nest(nest, rows | columns | {p.result: total}).stores
    values = reachable([a, b, *(x for store in stores for x in store.inputs())])

    may_round = a.dtype is F32 and p.result.args[0].attr.tiled != "highest"
    # A single step gains nothing from TF32.
    precision = "tf32" if may_round and ka.extent > SMALLEST_TILE else "ieee"
    is_plain = sum(is_arithmetic(x) or x.op == "load" for x in values) <= 10
    tile = _choose_tile(p, a.dtype, a.dtype.itemsize == 2 or precision == "tf32", is_plain, target)
    e = TileEmitter(2, needs_wide_indices(values), prefix)
    programs = _bind_tiles(e, p.batch, Block(m, tile.m, 0), Block(n, tile.n, 1))
    type_name = primitives.type_name(total.dtype)
    sums = e.assign(f"tl.zeros([{tile.m}, {tile.n}], {type_name})")
    with e.loop(ka.extent, tile.k) as start:
        e.bind(ka, start, Block(ka, tile.k, 1))
        e.bind(kb, start, Block(kb, tile.k, 0))
        factors = factor(e, a, ka, [tile.m, tile.k]), factor(e, b, kb, [tile.k, tile.n])
        options = f'input_precision="{precision}", out_dtype={type_name}'
        e.scope.lines.append(f"{sums} = tl.dot({factors[0]}, {factors[1]}, {sums}, {options})")
    e.top.values[total] = sums
    e.store(stores, may_race=reads_what_it_writes(nest, nest.values()))
    return Body(e.top.lines, programs, tile.warps, tile.stages)
