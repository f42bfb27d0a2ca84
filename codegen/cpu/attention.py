"""Emits attention a block of queries at a time, so that its scores never leave the cache.

A task multiplies its queries by all keys, takes the softmax of those rows in scratch memory, and
multiplies them by the values.
"""

import math

from jax_kiln.codegen.cpu.gemm import emit_gemm, padded_row
from jax_kiln.codegen.cpu.gemm_schedule import Blocks, cut, enough_tasks
from jax_kiln.codegen.cpu.nests import NestEmitter
from jax_kiln.codegen.cpu.scratch import Scratch
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.kernel.attention import Attention
from jax_kiln.codegen.kernel.ir import Access, Fold, Nest, Store, volume
from jax_kiln.codegen.kernel.products import Product
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.maths import exponential
from jax_kiln.hlo.ops.movement import flatten_index
from jax_kiln.hlo.scalar import Index, Value

_SCORE_BYTES = 256 << 10
_MOST_ROWS = 192
_FEWEST_ROWS = 96  # Each block packs all keys and values again.
_FEWEST_ROWS_FOR_THREADS = 24


def _query_blocks(a: Attention, target: CpuTarget) -> Blocks:
    cached = max(_SCORE_BYTES // (volume(a.positions) * F32.itemsize), _FEWEST_ROWS)
    shared = max(volume(a.batch + a.rows) // enough_tasks(target), _FEWEST_ROWS_FOR_THREADS)
    return cut(a.rows, builder_of(a.result).index(0), min(cached, shared, _MOST_ROWS))


def _folded(primitive: str, start: float, x: Value, axes: Index) -> Value:
    b = builder_of(x)
    combiner = b.combiner([F32, F32], lambda formals: [b.apply(primitive, *formals)])
    return b.result(b.fold("reduce", [x, x.like(start)], Fold(axes, combiner)), 0, F32)


def emit_attention(e: NestEmitter, nest: Nest, a: Attention, scratch: Scratch) -> int:
    """Returns the number of tasks."""
    b, blocks = builder_of(a.result), _query_blocks(a, e.target)
    rows, row_length = blocks.inner, padded_row(volume(a.positions), F32.itemsize)
    column = flatten_index(b, a.positions, [axis.extent for axis in a.positions])
    offset = blocks.flat() * row_length + column
    buffer = scratch.buffer(blocks.size * row_length * F32.itemsize)
    held = b.load(Access(buffer), F32, offset)  # First the product, and then the weight.

    originals = [a.product, a.queries, a.keys, a.result]
    product, queries, keys, result = substitute(originals, blocks.positions)
    (scores,) = substitute([a.scores], blocks.positions | {a.product: held})
    powers = exponential.exp(scores - _folded("max", -math.inf, scores, a.positions))
    softmax = powers / _folded("add", 0, powers, a.positions)

    tasks = (*a.batch, *blocks.outer)
    with e.task_of(tasks):
        first = Nest((*rows, *a.positions), [Store(buffer, offset, (product,))])
        scoring = Product(product, queries, keys, (), rows, a.positions, a.depth)
        emit_gemm(e, first, scoring, scratch, may_divide=False)
        e.emit(Nest(first.grid, [Store(buffer, offset, (softmax,))]))
        last = Nest((*rows, *a.features), substitute_nest(nest, blocks.positions).stores)
        weighing = Product(result, held, a.values, (), rows, a.features, a.positions)
        emit_gemm(e, last, weighing, scratch, may_divide=False)
    return volume(tasks)
