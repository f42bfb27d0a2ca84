"""Recognises a nest that weighs values by the softmax of scores which come from a product."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest, volume
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.scalar import Index, Value

_WIDEST_HEAD = 256  # A block keeps whole rows of the queries and of the result in registers.


class Attention(NamedTuple):
    result: Value
    scores: Value
    values: Value
    product: Value
    """Of `queries` and `keys`, as the scores use it."""
    queries: Value
    keys: Value
    batch: Index
    rows: Index
    positions: Index
    """What the softmax runs over."""
    depth: Index
    features: Index


def find_attention(nest: Nest, computed: Sequence[Value]) -> Attention | None:
    results = [x for x in computed if x.op == "result"]
    if [x.args[0].op for x in results] != ["dot", "dot"] or not results[1].args[0].attr.is_softmax:
        return None
    (first,), (second,) = (x.args for x in results)
    scores, values = second.args
    is_key = [any(x.free & axis.free for axis in second.attr.axes) for x in first.args]
    if sorted(is_key) != [False, True] or {first.args[0].dtype, values.dtype} != {F32}:
        return None
    queries, keys = first.args[:: -1 if is_key[0] else 1]
    rows = tuple(x for x in nest.grid if x.free & queries.free & ~(keys.free | values.free))
    features = tuple(x for x in nest.grid if x.free & values.free & ~scores.free)
    if not (rows and features) or max(volume(features), volume(first.attr.axes)) > _WIDEST_HEAD:
        return None
    batch = tuple(axis for axis in nest.grid if axis not in rows + features)
    axes = batch, rows, second.attr.axes, first.attr.axes, features
    return Attention(results[1], scores, values, results[0], queries, keys, *axes)
