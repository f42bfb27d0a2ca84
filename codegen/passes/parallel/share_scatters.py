"""On a CPU with many threads, gives each the updates of a colliding scatter that fall in its part.

Chunks of the updates are sorted by owner, and each owner then takes its run of every chunk. The
sort is stable, so an element gets its updates in the order of one thread. This follows fusion, so
that the number of threads changes no other kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_kiln.codegen.analysis.splats import splat_source
from jax_kiln.codegen.cost.model import memory_seconds, work_seconds
from jax_kiln.codegen.cost.vectors import CACHE_LINE
from jax_kiln.codegen.expansions.scatters import flat_places, start_vectors
from jax_kiln.codegen.fusion.outlining import outline
from jax_kiln.codegen.kernel.lowering import without_reshapes
from jax_kiln.codegen.passes.parallel.share_loops import rewrite_outside_shared_loops
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32, U8, U32
from jax_kiln.hlo.ir import Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.indexing import GatherNumbers, colliding_dims, scatter_window
from jax_kiln.hlo.ops.owners import BUCKETS
from jax_kiln.hlo.shape import Shape, picked
from jax_kiln.support.integers import ceil_div, power_of_two_above, round_up

_UPDATE_SECONDS = 1.5e-9  # For its index, and for waiting on the update before.
_SORTING_SECONDS = 2e-9  # For each update.
_FORKS = 5
_LEAST_GAIN = 2
_LEAST_SAVED_SECONDS = 1e-4  # Less would not pay for compiling more kernels.
_LONGEST_CHUNK = 24_000  # With a power of two, all runs would start in one set of the cache.
_MOST_OWNERS = BUCKETS // 2
_LONGEST_MOVED_BYTES = CACHE_LINE // 4
_STRIPES = 16  # For each owner, so that updates of one region still have many.
_NARROWEST_STRIPE_BYTES = 4 * CACHE_LINE


class _Plan(NamedTuple):
    extents: list[int]
    """How many starts there are along each indexed dimension."""
    apart: list[int]
    """Which of those keep different starts apart, as windows do not. A place is a point of them."""
    stripe: int
    """How many places in a row have one owner."""
    owners: int
    chunk: int


_fusion = functools.partial(outline, reason="threads share a scatter by the owners of its updates")


def _indexed_dims(scatter: Instruction) -> tuple[int, ...]:
    return (*scatter["numbers"].start_index_map, *scatter["numbers"].operand_batching_dims)


def _plan(fusion: Instruction, target: Target) -> _Plan | None:
    """None unless it is a scatter that would gain."""
    *members, x = fusion.called[0].instructions
    if (
        x.opcode != "scatter"
        or x is not fusion.called[0].root
        or x.shape.is_tuple
        or not colliding_dims(x)
    ):
        return None
    window, dims, indexed = scatter_window(x), _indexed_dims(x), x["numbers"].start_index_map
    row, extents = math.prod(window), [x.dims[dim] - window[dim] + 1 for dim in dims]
    apart = [n for n, dim in enumerate(dims) if window[dim] == 1]
    places = math.prod(picked(extents, apart))
    count, row_bytes = x.operands[2].shape.size // row, row * x.dtype.itemsize
    # In another kernel, a reduction might round in another way.
    has_folds = any(OPS[each.opcode].category is Category.REDUCTION for each in members)
    if has_folds or not indexed or places < 2 or not math.prod(extents):
        return None
    if max(math.prod(extents), count) >= 1 << 30:
        return None
    most = min(target.threads, _MOST_OWNERS)
    stripe = max(places // (most * _STRIPES), _NARROWEST_STRIPE_BYTES // row_bytes, 1)
    stripe = power_of_two_above(stripe)
    owners = min(most, ceil_div(places, stripe))

    moving = memory_seconds(target, 2 * count * row_bytes, x.shape.nbytes)
    alone = count * _UPDATE_SECONDS + moving + sum(work_seconds(target, y) for y in members)
    # As it is, tasks share a batch, and the dimensions in front of the indexed ones.
    batches = picked(x.dims, x["numbers"].operand_batching_dims)
    before = alone / min(math.prod((*batches, *window[: min(indexed)])), target.threads)
    sorting = 0 if _has_sorted_runs(x) else count * _SORTING_SECONDS
    after = alone / owners + sorting / target.threads
    after += _FORKS * target.team_seconds(target.threads)
    if _LEAST_GAIN * after > before or before - after < _LEAST_SAVED_SECONDS:
        return None
    chunks = round_up(ceil_div(count, _LONGEST_CHUNK), target.threads)
    return _Plan(extents, apart, stripe, owners, max(ceil_div(count, chunks), 2))


def _buckets(b: Builder, scatter: Instruction, plan: _Plan) -> Instruction:
    """One more than each update's owner. Strays get the bucket after the last."""
    starts, extents = start_vectors(b, scatter)[0], plan.extents
    places = flat_places(b, starts, extents)
    is_inside = b.compare(places, "LT", math.prod(extents))
    if len(plan.apart) < len(extents):
        places = flat_places(b, [starts[n] for n in plan.apart], [extents[n] for n in plan.apart])
    stripes = b.apply("shift-right-logical", b.bitcast(places, U32), plan.stripe.bit_length() - 1)
    owners = b.select(is_inside, b.apply("remainder", stripes, plan.owners), plan.owners)
    buckets = b.convert(b.apply("add", owners, 1), U8)
    spare = -buckets.dims[0] % plan.chunk  # A pad would mask every load.
    return b.concatenate([buckets, b.full(plan.owners + 1, U8, [spare])], 0) if spare else buckets


def _counts(b: Builder, zeros: Instruction, buckets: Instruction) -> Instruction:
    numbers = GatherNumbers((), (1,), (1,), 2, (0,), (0,))
    operands, add = [zeros, buckets, b.full(1, S32, buckets.dims)], b.binary_function("add", S32)
    return b.make("scatter", operands, called=[add], numbers=numbers, unique=False)


def _cursors(b: Builder, counts: Instruction) -> Instruction:
    operands = b.pad(counts, 1, 1, -1), b.full(0, S32)
    return b.make("cumulative", operands, called=[b.binary_function("add", S32)], dimension=1)


def _lists(b: Builder, scatter: Instruction) -> list[Instruction]:
    """Its indices and updates, with a row for each update."""
    starts, update = start_vectors(b, scatter)[0], scatter.operands[2]
    (count,), offsets = starts[0].dims, scatter["numbers"].offset_dims
    columns = [b.reshape(b.convert(x, S32), (count, 1)) for x in starts]
    rows = b.transpose(update, [*scatter["numbers"].batch_part(range(update.shape.rank)), *offsets])
    indices = b.concatenate(columns, 1) if columns[1:] else columns[0]
    return [indices, b.reshape(rows, (count, *picked(update.dims, offsets)))]


def _lists_behind(x: Instruction) -> list[Instruction] | None:
    """The operands from whose row it makes each of its own. None if it is not made that way."""
    if splat_source(x):
        return []
    if x.shape.nbytes <= x.dims[0] * _LONGEST_MOVED_BYTES:
        return None
    if x.opcode == "gather":
        numbers = x["numbers"]
        is_by_rows = 0 not in numbers.offset_dims and numbers.index_vector_dim
        return x.operands[1:] if is_by_rows and not numbers.operand_batching_dims else None
    if x.opcode == "broadcast" and 0 not in x["dimensions"]:
        return []
    if x.opcode == "broadcast" and x["dimensions"][0] == 0 and x.operands[0].dims[0] == x.dims[0]:
        return x.operands
    is_elementwise = OPS[x.opcode].category is Category.ELEMENTWISE
    return [each for each in x.operands if each.dims] if is_elementwise else None


def _reordered(
    b: Builder,
    lists: Sequence[Instruction],
    length: int,
    moved: Callable[[Instruction], Instruction],
) -> list[Instruction]:
    """The lists in a new order, with `length` rows. `moved` gives that for short rows.

    Long ones are made from those, or fetched by number. Fetching a short row would waste most of a
    cache line.
    """
    new: dict[Instruction, Instruction] = {}
    numbers = functools.cache(lambda: moved(b.iota(lists[0].dims[:1], 0)))
    for x in post_order(lists, lambda each: _lists_behind(each) or ()):
        if (behind := _lists_behind(x)) is not None:
            kept = len(x.operands) if not behind else int(x.opcode == "gather")
            operands = x.operands[:kept] + [new.get(y, y) for y in x.operands[kept:]]
            new[x] = b.append(x.clone(operands))
            new[x].shape = Shape(x.dtype, (length, *x.dims[1:]))
        elif x.shape.nbytes <= x.dims[0] * _LONGEST_MOVED_BYTES:
            new[x] = moved(x)
        else:
            by_row = GatherNumbers(tuple(range(1, x.shape.rank)), (0,), (0,), 1)
            new[x] = b.make("gather", [x, numbers()], numbers=by_row, sizes=(1, *x.dims[1:]))
    return [new[x] for x in lists]


def _by_owner(b: Builder, fusion: Instruction, plan: _Plan) -> Instruction:
    (fused,), given, old = fusion.called, fusion.operands, fusion.called[0].root["numbers"]
    buckets = _fusion(b, given, lambda b, *args: _buckets(b, b.inline(fused, args), plan))
    dims = buckets.dims[0] // plan.chunk, plan.chunk
    zeros = _fusion(b, [], lambda b: b.full(0, S32, (dims[0], BUCKETS)))
    counts = _fusion(b, [zeros, buckets], lambda b, x, y: _counts(b, x, b.reshape(y, dims)))
    cursors = _fusion(b, [counts], _cursors)

    def sort(b: Builder, *args: Instruction) -> Instruction:
        short = [args[0], b.reshape(args[1], dims)]

        def note(x: Instruction) -> Instruction:
            short.append(x)
            return x

        _reordered(b, _lists(b, b.inline(fused, args[2:])), buckets.dims[0], note)
        return b.make("bucket-rows", short)

    ends, *moved = b.unpack(_fusion(b, [cursors, buckets, *given], sort))

    def scatter(b: Builder, x: Instruction, ends: Instruction, *args: Instruction) -> Instruction:
        short, lists = iter(args[len(given) :]), _lists(b, b.inline(fused, args[: len(given)]))
        indices, rows = _reordered(b, lists, buckets.dims[0], lambda _: next(short))
        dropped = tuple(sorted(old.collapsed_slice_dims + old.operand_batching_dims))
        offsets = tuple(range(1, rows.shape.rank))
        numbers = GatherNumbers(offsets, dropped, _indexed_dims(fused.root), 1)
        operands = x, indices, rows, b.slice(ends, 1, 0, plan.owners + 1)
        return b.make("scatter-by-owner", operands, called=fused.root.called, numbers=numbers)

    return _fusion(b, [given[0], ends, *given, *moved], scatter)


def _has_sorted_runs(x: Instruction) -> bool:
    """Whether it applies one number at each of a sorted list of places, as in `nonzero`."""
    is_list = x.shape.rank == 1 and x.operands[2].shape.rank == 1 and not x["numbers"].offset_dims
    return is_list and "is_sorted" in x.attrs and bool(splat_source(x.operands[2]))


def _run_starts(b: Builder, places: Instruction, extent: int, owners: int) -> Instruction:
    """Cuts sorted places into equal parts, and moves each cut back to the start of its run."""
    (count,), number = places.dims, b.iota([owners + 1], 0)

    def at(positions: Instruction) -> Instruction:
        return b.make(
            "gather", [places, positions], numbers=GatherNumbers((), (0,), (0,), 1), sizes=(1,)
        )

    wanted = at(b.apply("multiply", number, count // owners))
    wanted = b.select(b.compare(number, "EQ", owners), extent, b.apply("clamp", 0, wanted, extent))
    found = b.full(0, S32, number.dims)
    for bit in reversed(range(count.bit_length())):
        further = b.apply("minimum", b.apply("add", found, 1 << bit), count)
        found = b.select(
            b.compare(at(b.apply("subtract", further, 1)), "LT", wanted), further, found
        )
    return b.reshape(found, (1, owners + 1))


def _by_runs(b: Builder, fusion: Instruction, owners: int) -> Instruction:
    """The list is in the order of its owners already."""
    (fused,), given = fusion.called, fusion.operands
    indices = without_reshapes(fused.root.operands[1])
    if indices.opcode == "parameter" and indices.shape.rank == 1 and indices.dtype is S32:
        places = given[indices["number"]]
    else:
        places = _fusion(b, given, lambda b, *args: _lists(b, b.inline(fused, args))[0])
    count = places.dims[0]
    bounds = _fusion(
        b, [places], lambda b, x: _run_starts(b, b.reshape(x, [count]), fusion.dims[0], owners)
    )

    def scatter(b: Builder, *args: Instruction) -> Instruction:
        operands = (
            args[0],
            b.reshape(args[-2], [count]),
            b.inline(fused, args[:-2]).operands[2],
            args[-1],
        )
        numbers = GatherNumbers((), (0,), (0,), 1)
        return b.make("scatter-by-owner", operands, called=fused.root.called, numbers=numbers)

    return _fusion(b, [*given, places, bounds], scatter)


def share_scatters(module: Module, target: Target) -> bool:
    def share(b: Builder, x: Instruction) -> Instruction | None:
        plan = _plan(x, target) if x.opcode == "fusion" else None
        if not plan:
            return None
        has_runs = _has_sorted_runs(x.called[0].root)
        shared = _by_runs(b, x, target.threads) if has_runs else _by_owner(b, x, plan)
        shared.name, shared.attrs["reason"] = x.name, x["reason"]
        return shared

    return rewrite_outside_shared_loops(module, share, target)
