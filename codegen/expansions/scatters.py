"""Scatters in which updates may collide."""

import math

from jax_kiln.codegen.expansions import scans, sorts
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import PRED, S32, S64
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.ops.indexing import (
    GatherNumbers,
    colliding_dims,
    scatter_operands,
    scatter_window,
)
from jax_kiln.hlo.ops.reduction import identity, monoid
from jax_kiln.hlo.shape import Shape

_MOST_TURNS = 64  # Up to this many colliding updates, a GPU kernel just takes them in turn.


def expand_select_and_scatter(b: Builder, x: Instruction, target: Target) -> Instruction:
    """Finds the place that each window selects, then scatters to those places."""
    (operand, source, init), (select, scatter) = x.operands, x.called
    size = operand.shape.size
    place_type = S32 if size < 2**31 else S64

    def choose(b: Builder, *args: Instruction) -> Instruction:
        old, old_place, new, new_place = args
        keeps = b.apply("and", b.compare(old_place, "GE", 0), b.inline(select, [old, new]))
        keeps = b.apply("or", keeps, b.compare(new_place, "LT", 0))
        return b.tuple([b.select(keeps, old, new), b.select(keeps, old_place, new_place)])

    places = b.reshape(b.iota([size], 0, place_type), operand.dims)
    operands = [operand, places, b.full(0, operand.dtype), b.full(-1, place_type)]
    chooser = b.function("choose", [Shape(operand.dtype), Shape(place_type)] * 2, choose)
    chosen = b.element(b.make("reduce-window", operands, called=[chooser], window=x["window"]), 1)
    numbers = GatherNumbers((), (0,), (0,), source.shape.rank)
    is_disjoint = all(each.stride >= each.size for each in x["window"])
    operands = [b.broadcast(init, [size], ()), chosen, source]
    flat = b.make("scatter", operands, called=[scatter], numbers=numbers, unique=is_disjoint)
    return b.reshape(expand_colliding_scatter(b, flat, target) or flat, x.dims)


def _start_vectors(b: Builder, x: Instruction) -> tuple[list[Instruction], list[int]]:
    """Each component of the start indices as a flat array, and the dimension that it indexes.

    Batching dimensions become components too.
    """
    numbers, (_, indices, _) = x["numbers"], scatter_operands(x)
    batch = numbers.batch_dims(indices.shape)
    dim, count = numbers.index_vector_dim, math.prod(batch)
    pieces = [
        b.slice(indices, dim, n, n + 1) if dim < indices.shape.rank else indices
        for n in range(len(numbers.start_index_map))
    ]
    pieces += [b.iota(batch, at - (at > dim)) for at in numbers.start_indices_batching_dims]
    return [b.reshape(piece, [count]) for piece in pieces], [
        *numbers.start_index_map,
        *numbers.operand_batching_dims,
    ]


def _segmented(b: Builder, reducer: Computation) -> Computation:
    def step(b: Builder, *args: Instruction) -> Instruction:
        left_starts, left, right_starts, right = args
        total = b.select(right_starts, right, b.inline(reducer, [left, right]))
        return b.tuple([b.apply("or", left_starts, right_starts), total])

    return b.function("segmented", [Shape(PRED), reducer.root.shape] * 2, step)


def expand_colliding_scatter(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """On a GPU: sort the updates by place, fold each run, and scatter one update for each place.

    Unlike atomics, this gives the same bits every time.
    """
    numbers, (inputs, _, updates), (reducer,) = x["numbers"], scatter_operands(x), x.called
    colliding, opcode = colliding_dims(x), monoid(reducer)
    overwrites = reducer.root is reducer.parameters[-1]
    if not target.is_gpu or math.prod(updates[0].dims[dim] for dim in colliding) <= _MOST_TURNS:
        return None
    if len(inputs) > 1 or not (opcode or overwrites) or set(colliding) & set(numbers.offset_dims):
        return None

    (operand,), (update,), window = inputs, updates, scatter_window(x)
    starts, dims = _start_vectors(b, x)
    extents = [operand.dims[dim] - window[dim] + 1 for dim in dims]
    nowhere, count = math.prod(extents), math.prod(numbers.batch_part(update.dims))
    key_type = S32 if nowhere < 2**31 else S64
    key, fits = b.full(0, key_type, [count]), b.full(True, PRED, [count])
    for start, extent in zip(starts, extents, strict=True):
        in_range = b.apply(
            "and",
            b.compare(start, "GE", 0),
            b.compare(start, "LE", min(extent - 1, start.dtype.highest)),
        )
        key = b.apply("add", b.apply("multiply", key, extent), b.convert(start, key_type))
        fits = b.apply("and", fits, in_range)
    key = b.select(fits, key, nowhere)
    order = sorts.argsort(b, target, [key], 0)
    key = sorts.take_along(b, key, order, 0)

    window_dims = [update.dims[dim] for dim in numbers.offset_dims]
    rows = b.transpose(
        update, [*numbers.batch_part(range(update.shape.rank)), *numbers.offset_dims]
    )
    trailing = tuple(range(1, len(window_dims) + 1))
    by_row = GatherNumbers(trailing, (0,), (0,), 1)
    rows = b.make(
        "gather",
        [b.reshape(rows, [count, *window_dims]), order],
        numbers=by_row,
        sizes=(1, *window_dims),
    )
    if opcode:
        wide = rows.dtype.wide
        is_first = b.broadcast(b.compare(key, "NE", b.pad(key, 0, 1, -1, -1)), rows.dims, [0])
        inits = [b.full(False, PRED), b.full(identity(opcode, wide), wide)]
        step = _segmented(b, b.binary_function(opcode, wide))
        rows = b.convert(
            scans.scan(b, target, step, [is_first, b.convert(rows, wide)], inits, 0)[1], rows.dtype
        )

    is_last = b.apply(
        "and", b.compare(key, "NE", b.pad(key, 0, -1, 1, -1)), b.compare(key, "LT", nowhere)
    )
    components = []
    for n, extent in enumerate(extents):
        component = b.apply(
            "remainder", b.apply("divide", key, math.prod(extents[n + 1 :])), extent
        )
        components.append(b.reshape(b.select(is_last, component, -1), [count, 1]))
    dropped = tuple(sorted(numbers.collapsed_slice_dims + numbers.operand_batching_dims))
    operands = [operand, b.concatenate(components, 1), rows]
    return b.make(
        "scatter",
        operands,
        called=x.called,
        numbers=GatherNumbers(trailing, dropped, tuple(dims), 1),
        unique=True,
    )
