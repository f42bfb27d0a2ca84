"""A CPU's sort of rows that are too few for its threads: they sort chunks, and then merge them.

Every step is stable, so the order is that of one thread. A comparator may not even be consistent,
so it gets the very merges that one thread does: those of runs whose lengths are powers of two.
"""

from collections.abc import Sequence

from jax_kiln.codegen.expansions.chunks import in_chunks
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.shape import Shape, placed
from jax_kiln.support.integers import ceil_div, power_of_two_above, round_up

_PASS_SECONDS = 2e-9  # For one element, in a merge or in a byte's pass of a radix sort.
_FORKS_IN_A_ROUND = 4  # A round also waits for its data to come from other cores.
_OUT_OF_CACHE = 1.25  # Times slower. Zen 5 loses less, and Sapphire Rapids more.
_LEVELS_IN_A_PASS = 8  # Of a sort of values in vectors, which take as long as one merge.
_LEAST_GAIN = 1.5  # A radix sort skips the bytes that all keys share, and merges skip nothing.
_LEAST_GAIN_IN_VECTORS = 1.25


def _runs(chunk: int, length: int) -> list[int]:
    """The length of the sorted runs before each round of merges."""
    return [chunk << n for n in range((ceil_div(length, chunk) - 1).bit_length())]


def _chunk_length(
    target: Target, rows: int, length: int, key_bytes: int | None, in_vectors: bool = False
) -> int:
    """The one that sorts soonest, which may be the whole row. A comparator has no `key_bytes`."""
    if rows >= target.threads:
        return length
    share = rows * length / target.threads

    def seconds(chunk: int) -> float:
        turns = ceil_div(rows * ceil_div(length, chunk), target.threads)
        levels, nbytes = (chunk - 1).bit_length(), 2 * chunk * ((key_bytes or 0) + S32.itemsize)
        sorting = (
            turns * chunk * (levels / _LEVELS_IN_A_PASS if in_vectors else key_bytes or levels)
        )
        is_cached = in_vectors or nbytes <= target.cached_bytes // target.threads_per_core
        # One thread does the whole of a merge that has a comparator.
        merges = [share if key_bytes else max(share, 2 * run) for run in _runs(chunk, length)]
        rounds = [share, *merges] if merges and not in_vectors else merges  # Keys are put in order.
        overhead = len(rounds) * _FORKS_IN_A_ROUND * target.team_seconds(target.threads)
        return (
            sorting * (1 if is_cached else _OUT_OF_CACHE) + sum(rounds)
        ) * _PASS_SECONDS + overhead

    counts = [*(2 << n for n in range(target.threads.bit_length())), target.threads // rows]
    chunks = [ceil_div(length, count) for count in counts]
    best = min(chunks if key_bytes else map(power_of_two_above, chunks), key=seconds)
    least_gain = _LEAST_GAIN_IN_VECTORS if in_vectors else _LEAST_GAIN
    return best if least_gain * seconds(best) < seconds(length) else length


def sort_keys(b: Builder, target: Target, key: Instruction, dim: int) -> Instruction:
    """The unsigned `key` itself in order. Each chunk is sorted in vectors."""
    shape, length, last = key.shape, key.dims[dim], key.shape.rank - 1
    chunk = _chunk_length(target, shape.size // length, length, shape.dtype.itemsize, True)
    if not (runs := _runs(chunk, length)):
        return b.make("sort-keys", [key], dimension=dim)
    order = [*(d for d in range(shape.rank) if d != dim), dim]
    highest = b.full(key.dtype.highest, key.dtype)
    chunks = in_chunks(b, b.transpose(key, order), last, chunk, highest)
    chunks = b.make("sort-keys", [chunks], dimension=last + 1)
    key = b.reshape(chunks, (*chunks.dims[:last], round_up(length, chunk)))
    key = b.slice(key, last, 0, length)
    for run in runs:
        key = b.element(b.make("merge-pairs", [key, key], dimension=last, run=run, dropped=1), 0)
    return b.transpose(key, placed(range(shape.rank), order))


def _with_padding_last(b: Builder, less: Computation) -> Computation:
    """A comparator that takes one more key first, which says whether an element is padding."""

    def compare(b: Builder, pads: Instruction, other: Instruction, *x: Instruction) -> Instruction:
        return b.apply("and", b.apply("not", pads), b.apply("or", other, b.inline(less, x)))

    return b.function("less", [Shape(PRED)] * 2 + [x.shape for x in less.parameters], compare)


def _sorted_chunks(
    b: Builder, keys: Sequence[Instruction], less: Sequence[Computation], chunk: int
) -> list[Instruction]:
    """The keys and their places, with each chunk of the last dimension in order."""
    *rows, length = keys[0].dims
    fills = (b.full(0 if less else x.dtype.highest, x.dtype) for x in keys)
    chunks = [in_chunks(b, x, len(rows), chunk, fill) for x, fill in zip(keys, fills, strict=True)]
    padded = *rows, round_up(length, chunk)
    places = b.reshape(b.iota(padded, len(rows)), chunks[0].dims)
    if less and length % chunk:
        chunks, less = [b.compare(places, "GE", length), *chunks], [_with_padding_last(b, *less)]
    operands, flags = [*chunks, places], len(chunks) - len(keys)
    ordered = b.make("sort-rows", operands, called=less, dimension=len(padded), dropped=flags)
    return [b.slice(b.reshape(x, padded), len(rows), 0, length) for x in b.unpack(ordered)]


def argsort(
    b: Builder, target: Target, keys: Sequence[Instruction], dim: int, less: Sequence[Computation]
) -> Instruction | None:
    """Without `less`, the one key is unsigned. None if a thread had better sort each whole row."""
    shape, length = keys[0].shape, keys[0].dims[dim]
    key_bytes = None if less else shape.dtype.itemsize
    chunk = _chunk_length(target, shape.size // length, length, key_bytes)
    if not (runs := _runs(chunk, length)):
        return None
    order = [*(d for d in range(shape.rank) if d != dim), dim]
    state = _sorted_chunks(b, [b.transpose(x, order) for x in keys], less, chunk)
    for run in runs:
        last, dropped = shape.rank - 1, len(keys) if run == runs[-1] else 0
        merged = b.make("merge-pairs", state, called=less, dimension=last, run=run, dropped=dropped)
        state = b.unpack(merged)
    return b.transpose(state[0], placed(range(shape.rank), order))
