"""Puts tiled products into forms that their kernels are good at."""

from typing import Any

from jax_kiln.codegen.analysis.contiguity import contiguous_dimension
from jax_kiln.codegen.expansions import dilations, factors, thin_convolutions
from jax_kiln.codegen.expansions.windows import is_worth_padding, unpadded
from jax_kiln.codegen.target import Target, TileTarget, VectorTarget
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.contraction import DotNumbers
from jax_kiln.hlo.ops.movement import Padding
from jax_kiln.hlo.shape import Shape

_SHORTEST_MASKED_RUN = 32  # Features. Without masks, a whole row of the window is one run.
_MOST_SEPARATE_ROWS = 6
_SUM_OF_LANES = 10


def expand_complex(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """A complex product is four real ones."""
    if not x.dtype.is_complex or not target.is_tiled(x):
        return None
    lhs, rhs = (b.convert(operand, x.dtype) for operand in x.operands)

    def product(left: str, right: str) -> Instruction:
        parts = [b.apply(left, lhs), b.apply(right, rhs)]
        return b.make(x.opcode, parts, Shape(x.dtype.part), **x.attrs)

    real = b.apply("subtract", product("real", "real"), product("imag", "imag"))
    imag = b.apply("add", product("real", "imag"), product("imag", "real"))
    return b.apply("complex", real, imag)


def _row_by_row(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """A few rows times a large matrix that lies along the depth, as in `tokens @ weights.T`.

    A tile would leave most lanes idle. One sum for each row fills them, and the sums share a loop.
    """
    numbers, side = x["numbers"], int(x.operands[1].shape.size < x.operands[0].shape.size)
    few, large = x.operands[side], x.operands[1 - side]
    if not isinstance(target, VectorTarget) or numbers[2] or len(numbers[0]) != 1:
        return None
    (inner,), depth = numbers[side], few.dims[numbers[side][0]]
    rows = few.shape.size // depth
    is_cheaper = rows * (depth / target.lanes + _SUM_OF_LANES) <= depth  # In instructions.
    if not 2 <= rows <= _MOST_SEPARATE_ROWS or not is_cheaper:
        return None
    is_along_depth = contiguous_dimension(large) in numbers[1 - side]
    if large.shape.nbytes < target.cached_bytes or not is_along_depth or not x.dtype.is_float:
        return None
    order = [*(dim for dim in range(few.shape.rank) if dim != inner), inner]
    matrix = b.barrier(b.reshape(b.transpose(few, order), (rows, depth)))
    attrs: dict[str, Any] = x.attrs | {"numbers": DotNumbers(numbers[1 - side], (0,))}
    vectors = [b.reshape(b.slice(matrix, 0, n, n + 1), (depth,)) for n in range(rows)]
    sums = [b.make("dot", [large, each], Shape(x.dtype), **attrs) for each in vectors]
    dims = (x.shape.size // rows, 1) if side else (1, x.shape.size // rows)
    return b.reshape(b.concatenate([b.reshape(each, dims) for each in sums], side), x.dims)


def expand_dot(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    return expand_complex(b, x, target) or factors.expand(b, x, target) or _row_by_row(b, x, target)


def expand_convolution(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    if (number := dilations.dimension_to_split(x)) is not None:
        return dilations.by_phases(b, x, number, lambda y: _phases(b, y, target))
    if isinstance(target, TileTarget) and not x.dtype.is_complex:
        return factors.with_channels_last(b, x, target)
    return thin_convolutions.expand(b, x, target) or _with_stored_input(b, x, target)


def _phases(b: Builder, x: Instruction, target: Target) -> Instruction:
    """On a CPU, narrow phases get a stored kernel. Else each would have a vector to itself."""
    (image, kernel), outputs = x.operands, x.dims[x["numbers"].output_feature_dimension]
    is_last = dilations.dimension_to_split(x) is None
    if is_last and isinstance(target, VectorTarget) and outputs < 4 * target.lanes:
        x = b.append(x.clone([image, b.barrier(kernel)]))
    return expand_convolution(b, x, target) or x


def _with_stored_input(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """A CPU packs each input element once for every tap, and is slow at gathering under masks.

    So an input that is dilated, or has a spatial dimension innermost, is first stored padded, and
    with its batch or features innermost if they can fill a vector. One that is not packed, or has
    only a few features, is padded in its own order.
    """
    if x.dtype.is_complex:
        return expand_complex(b, x, target)
    (image, kernel), numbers, window = x.operands, x["numbers"], x["window"]
    batch, features, *spatial = numbers.orders()[0]
    minor = max((dim for dim, size in enumerate(image.dims) if size > 1), default=features)
    is_dilated = any(each.base_dilation > 1 for each in window)
    if not target.is_tiled(x):
        if minor not in spatial or not is_worth_padding(x, window[spatial.index(minor)], target):
            return None
        order = list(range(image.shape.rank))
    elif all(each.size == 1 for each in window):
        return None
    elif not (is_dilated or minor in spatial):
        is_short = image.dims[minor] < _SHORTEST_MASKED_RUN
        if not is_short or not spatial or not is_worth_padding(x, window[-1], target):
            return None
        order = list(range(image.shape.rank))
    else:
        if minor in spatial:
            minor = next((dim for dim in (features, batch) if image.dims[dim] >= 8), minor)
        order = [*(dim for dim in (batch, *spatial, features) if dim != minor), minor]
    paddings = {dim: each.padding for dim, each in zip(spatial, window, strict=True)}
    padding = tuple(paddings.get(dim, Padding()) for dim in order)
    padded = b.make("pad", [b.transpose(image, order), b.full(0, image.dtype)], padding=padding)
    stored = b.barrier(padded)
    numbers = numbers._replace(
        input_batch_dimension=order.index(batch),
        input_feature_dimension=order.index(features),
        input_spatial_dimensions=tuple(map(order.index, spatial)),
    )
    attrs: dict[str, Any] = x.attrs | {"numbers": numbers, "window": unpadded(window)}
    return b.make("convolution", [stored, kernel], x.shape, **attrs)
