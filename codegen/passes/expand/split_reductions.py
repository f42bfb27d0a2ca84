"""Splits long reductions into stages, for accuracy and so that threads can share them.

For a product that is split-K. The split depends only on shapes and the target, so any number of
threads gives the same bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax_kiln.codegen.analysis.contiguity import contiguous_dimension
from jax_kiln.codegen.cost import tensor_tiles
from jax_kiln.codegen.expansions.chunks import in_chunks
from jax_kiln.codegen.expansions.long_convolutions import in_pieces
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.contraction import Convolution, Dot, DotNumbers, MatrixSizes
from jax_kiln.hlo.ops.reduction import identity, inputs_and_inits, monoid
from jax_kiln.hlo.shape import Shape, with_size
from jax_kiln.support.integers import ceil_div

_MOST_UNROLLED_PARTS = 8


def _even_chunk(size: int, limit: int) -> int:
    """A divisor of `size` near `limit`, so that nothing needs padding; failing that, `limit`."""
    return next((n for n in range(limit, limit // 4, -1) if size % n == 0), limit)


def _chunk_limit(target: Target, x: Instruction, reduced: Sequence[int]) -> int:
    length = math.prod(x.dims[dim] for dim in reduced)
    return target.reduction_chunk(
        length, x.shape.size // length, contiguous_dimension(x) in reduced
    )


def _reduce_in_stages(
    b: Builder,
    target: Target,
    reducer: Computation,
    inputs: list[Instruction],
    inits: Sequence[Instruction],
    reduced: list[int],
) -> list[Instruction]:
    """`inits` must be identities, as they start every chunk."""
    while reduced:
        dims = inputs[0].dims
        room, stage = _chunk_limit(target, inputs[0], reduced), []
        while reduced and dims[reduced[-1]] <= room:
            stage.append(reduced.pop())
            room //= dims[stage[-1]]
        if reduced and (room >= 4 or math.prod(dims[dim] for dim in stage) == 1):
            dim = reduced[-1]
            chunk = _even_chunk(dims[dim], room)
            pairs = zip(inputs, inits, strict=True)
            inputs = [in_chunks(b, x, dim, chunk, init) for x, init in pairs]
            stage = [later + 1 for later in (*stage, dim)]
        operands, dimensions = [*inputs, *inits], tuple(sorted(stage))
        inputs = b.unpack(b.make("reduce", operands, called=[reducer], dimensions=dimensions))
    return inputs


def _split_reduce(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    (inputs, inits), reduced = inputs_and_inits(x), sorted(x["dimensions"])
    dims, (reducer,) = inputs[0].dims, x.called
    if math.prod(dims[dim] for dim in reduced) <= _chunk_limit(target, inputs[0], reduced):
        return None
    opcode = monoid(reducer)
    if opcode is None:
        return b.one_or_tuple(_reduce_in_stages(b, target, reducer, inputs, inits, reduced))
    wide = x.dtype.wide
    start, step = b.full(identity(opcode, wide), wide), b.binary_function(opcode, wide)
    (total,) = _reduce_in_stages(b, target, step, [b.convert(inputs[0], wide)], [start], reduced)
    return b.convert(b.apply(opcode, total, b.convert(inits[0], wide)), x.dtype)


def _sum_of_parts(b: Builder, parts: Instruction, dim: int, target: Target) -> Instruction:
    """On a GPU a few are added one by one, which any kernel can do as it reads them."""
    if isinstance(target, TileTarget) and parts.dims[dim] <= _MOST_UNROLLED_PARTS:
        slices = (b.slice(parts, dim, n, n + 1) for n in range(parts.dims[dim]))
        total = functools.reduce(functools.partial(b.apply, "add"), slices)
        return b.reshape(total, parts.dims[:dim] + parts.dims[dim + 1 :])
    total = b.sum(parts, [dim])
    return _split_reduce(b, total, target) or total


def _factors(x: Instruction, sizes: MatrixSizes, target: TileTarget) -> tensor_tiles.Factors:
    left, right = (each.dtype for each in x.operands)
    dtype = left if left is right and left in target.factor_types else x.dtype.wide
    return tensor_tiles.Factors.of(sizes, dtype, x["precision"])


def _convolution_parts(x: Instruction, sizes: MatrixSizes, features: int, target: Target) -> int:
    def dividing(most: int) -> int:
        return next(n for n in range(most, 0, -1) if features % n == 0)

    if not isinstance(target, TileTarget):
        return dividing(ceil_div(sizes.k, target.contraction_chunk(sizes, True, False)))
    factors = _factors(x, sizes, target)
    counts = sorted(set(map(dividing, tensor_tiles.part_counts(target, factors))))
    return min(counts, key=lambda n: tensor_tiles.split_seconds(target, factors, n))


def _split_convolution(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """The input's features become groups. In a kernel's gradient, those are the batch."""
    op, (image, kernel) = OPS["convolution"], x.operands
    assert isinstance(op, Convolution)
    if not (target.is_tiled(x) and x.dtype.is_float):
        return None
    sizes, (_, (outputs, inputs, *_), (_, features, *_)) = op.sizes(x), x["numbers"].orders()
    parts = _convolution_parts(x, sizes, kernel.dims[inputs], target)
    if parts == 1 or sizes.batch > 1:
        return None
    shorter = with_size(kernel.dims, inputs, kernel.dims[inputs] // parts)
    apart = b.reshape(kernel, (*shorter[:inputs], parts, *shorter[inputs:]))
    order = [dim + (dim >= inputs) for dim in range(len(shorter))]
    order.insert(outputs, inputs)
    grouped = b.reshape(b.transpose(apart, order), with_size(shorter, outputs, parts * sizes.n))
    attrs: dict[str, Any] = x.attrs | {"feature_groups": parts}
    partial = b.make("convolution", [image, grouped], Shape(x.dtype.wide), **attrs)
    partial = in_pieces(b, partial, target) or partial
    partial = b.reshape(partial, (*x.dims[:features], parts, *x.dims[features:]))
    return b.convert(_sum_of_parts(b, partial, features, target), x.dtype)


def _split_dot(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """Chunks of the longest contracted dimension become a batch, which is then summed."""
    op, numbers = OPS["dot"], x["numbers"]
    assert isinstance(op, Dot)
    k = op.sizes(x).k
    is_contiguous = all(contiguous_dimension(x.operands[side]) in numbers[side] for side in (0, 1))
    if isinstance(target, TileTarget) and target.is_tiled(x):
        limit = tensor_tiles.best_chunk(target, _factors(x, op.sizes(x), target))
    else:
        limit = target.contraction_chunk(op.sizes(x), target.is_tiled(x), is_contiguous)
    if k <= limit or not x.dtype.part.is_float:
        return None
    pairs = zip(numbers[0], numbers[1], strict=True)
    chosen = max(pairs, key=lambda pair: x.operands[0].dims[pair[0]])
    size = x.operands[0].dims[chosen[0]]
    is_aligned = isinstance(target, TileTarget) and target.is_tiled(x) and size == k
    chunk = limit if is_aligned else _even_chunk(size, max(limit * size // k, 1))
    operands = [
        in_chunks(b, each, dim, chunk, b.full(0, each.dtype))
        for each, dim in zip(x.operands, chosen, strict=True)
    ]
    inner = [tuple(d + (d >= chosen[side]) for d in numbers[side]) for side in (0, 1)]
    outer = [(at, *(d + (d > at) for d in numbers[2 + side])) for side, at in enumerate(chosen)]
    shape, numbers = x.shape._replace(dtype=x.dtype.wide), DotNumbers(*inner, *outer)
    partial = b.make("dot", operands, shape, numbers=numbers, precision=x["precision"])
    return b.convert(_sum_of_parts(b, partial, 0, target), x.dtype)


def _split(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    if x.opcode == "reduce":
        return _split_reduce(b, x, target)
    if x.opcode == "convolution":
        return _split_convolution(b, x, target) or in_pieces(b, x, target)
    return _split_dot(b, x, target) if x.opcode == "dot" else None


def split_reductions(module: Module, target: Target) -> bool:
    opcodes = ["reduce", "dot", "convolution"]
    return rewrite_all(module, functools.partial(_split, target=target), opcodes)
