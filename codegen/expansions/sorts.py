"""A sort finds a permutation and gathers by it, or on a CPU may sort the values themselves.

Comparators that compare one key become that key, and on a CPU so do those with several in turn.
"""

import functools
import math
from collections.abc import Sequence

from jax_kiln.codegen.expansions import merge_sorts, radix_sorts
from jax_kiln.codegen.expansions.chunks import in_chunks
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.builder import Builder, branch_number
from jax_kiln.hlo.dtypes import PRED, S32, DType
from jax_kiln.hlo.ir import Computation, Instruction, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.indexing import GatherNumbers
from jax_kiln.hlo.shape import Shape

_LARGEST_K_BY_ROUNDS = 4
_WAYS = 4
_SHORTEST_CHUNK = 4
_LONGEST_COUNTED, _FEWEST_COUNTED_ROWS = 8, 64
_FEWEST_TESTED = 1 << 16  # Fewer elements would not pay for compiling two ways to sort them.
_SHORTEST_KEY_BY_KEY = 1024  # Shorter rows would not pay for compiling more kernels.


def take_along(b: Builder, x: Instruction, places: Instruction, dim: int) -> Instruction:
    if x.opcode == "iota" and x["dimension"] == dim:
        return b.convert(places, x.dtype)
    others = tuple(d for d in range(x.shape.rank) if d != dim)
    numbers = GatherNumbers((), (dim,), (dim,), x.shape.rank, others, others)
    return b.make("gather", [x, places], numbers=numbers, sizes=(1,) * x.shape.rank)


def _unsigned_key(b: Builder, x: Instruction, is_descending: bool) -> Instruction:
    """An unsigned integer that sorts as `x` does, with floats in total order."""
    x = b.convert(x, dtypes.U8 if x.dtype is PRED else x.dtype.wide)
    bits = x.dtype.bits
    key, top = b.bitcast(x, dtypes.integer(bits, signed=False)), 1 << (bits - 1)
    if x.dtype.is_float:
        sign = b.apply("shift-right-arithmetic", key, bits - 1)
        key = b.apply("xor", key, b.apply("or", sign, top))
    elif x.dtype.is_signed:
        key = b.apply("xor", key, top)
    return b.apply("not", key) if is_descending else key


def _key_of(b: Builder, test: Instruction, operands: Sequence[Instruction]) -> Instruction | None:
    """The key f(x), if a comparator's `test` is f(left) < f(right) or f(left) > f(right)."""
    if test.opcode != "compare" or test["direction"] not in ("LT", "GT"):
        return None
    dtype = test.operands[0].dtype
    if dtype.is_complex or (dtype.is_float and not test["total_order"]):
        return None
    left, right = (post_order([side], lambda each: each.operands) for side in test.operands)
    twins = dict(zip(left, right, strict=False))
    values: dict[Instruction, Instruction] = {}
    for each in left:
        twin = twins.get(each)
        if twin is None or (twin.opcode, twin.shape) != (each.opcode, each.shape) or each.dims:
            return None
        if each.opcode == "parameter":
            if each["number"] % 2 or twin["number"] != each["number"] + 1:
                return None
            values[each] = operands[each["number"] // 2]
        elif twin.attrs != each.attrs or twin.operands != [twins[x] for x in each.operands]:
            return None
        elif each.opcode == "constant":
            values[each] = b.broadcast(b.append(each.clone([])), operands[0].dims, ())
        elif OPS[each.opcode].category is Category.ELEMENTWISE or each.opcode == "bitcast-convert":
            inputs = [values[x] for x in each.operands]
            values[each] = b.make(each.opcode, inputs, each.shape, **each.attrs)
        else:
            return None
    if len(left) != len(right):
        return None
    return _unsigned_key(b, values[test.operands[0]], test["direction"] == "GT")


def _tests_in_turn(test: Instruction) -> list[Instruction]:
    """Those of a lexicographic comparator, which is `x < y or (x == y and ...)`, or else itself."""
    tests = []
    while test.opcode == "or" and test.operands[1].opcode == "and":
        first, (tie, rest) = test.operands[0], test.operands[1].operands
        is_twin = (first.opcode, first.operands) == (tie.opcode, tie.operands)
        if not is_twin or tie.attrs != first.attrs | {"direction": "EQ"}:
            break
        tests.append(first)
        test = rest
    return [*tests, test]


def _by_counting(b: Builder, key: Instruction, dim: int) -> Instruction:
    """An element's rank is how many come before it. Vectors then run across the rows."""
    keys = [b.slice(key, dim, n, n + 1) for n in range(key.dims[dim])]
    places, order = b.iota(key.dims, dim), b.full(0, S32, key.dims)
    for n, own in enumerate(keys[1:], start=1):
        before = (b.compare(x, "LE" if m < n else "LT", own) for m, x in enumerate(keys) if m != n)
        rank = functools.reduce(
            functools.partial(b.apply, "add"), (b.convert(each, S32) for each in before)
        )
        rows = b.reshape(rank, key.dims[:dim] + key.dims[dim + 1 :])
        ranks = b.broadcast(rows, key.dims, (d for d in range(key.shape.rank) if d != dim))
        order = b.select(b.compare(ranks, "EQ", places), n, order)
    return order


def argsort(
    b: Builder,
    target: Target,
    keys: Sequence[Instruction],
    dim: int,
    less: Sequence[Computation] = (),
    bits: int = 0,
) -> Instruction:
    """Without `less`, the one key is unsigned. Only its lowest `bits` are set, if that is given."""
    length = keys[0].dims[dim]
    is_tiny = length <= _LONGEST_COUNTED and keys[0].shape.size >= _FEWEST_COUNTED_ROWS * length
    if target.has_fast_threads and is_tiny and not less:
        return _by_counting(b, keys[0], dim)
    if target.has_fast_threads and (order := merge_sorts.argsort(b, target, keys, dim, less)):
        return order
    is_short = keys[0].dims[dim] <= radix_sorts.BLOCK
    if target.has_fast_threads or (is_short and not less and keys[0].dtype.bits <= 32):
        return b.make("argsort", keys, called=less, dimension=dim)
    if not less and not is_short:
        return radix_sorts.argsort(b, target, keys[0], dim, bits or keys[0].dtype.bits)
    state, run = [*keys, b.iota(keys[0].dims, dim)], 1
    while run < keys[0].dims[dim]:
        ways = 2 if 2 * run >= keys[0].dims[dim] else _WAYS
        merged = b.make("merge-runs", state, called=less, dimension=dim, run=run, ways=ways)
        state = b.unpack(merged)
        run *= ways
    return state[-1]


def _on_used_operands(b: Builder, sort: Instruction) -> tuple[list[Instruction], Computation]:
    """The operands that the comparator looks at, and a comparator that takes only those."""
    (less,) = sort.called
    users = less.users()
    used = sorted({n // 2 for n, parameter in enumerate(less.parameters) if users[parameter]}) or [
        0
    ]

    def on_keys(inner: Builder, *args: Instruction) -> Instruction:
        given = dict(zip((2 * n + side for n in used for side in (0, 1)), args, strict=True))
        every = [given.get(n) or inner.full(0, p.dtype) for n, p in enumerate(less.parameters)]
        return inner.inline(less, every)

    keys = [sort.operands[n] for n in used]
    return keys, b.function("less", [Shape(x.dtype) for x in keys for _ in "lr"], on_keys)


def _key_by_key(b: Builder, target: Target, keys: Sequence[Instruction], dim: int) -> Instruction:
    """The order of several unsigned keys, by a stable sort for each, from the last."""
    order = argsort(b, target, keys[-1:], dim)
    for key in reversed(keys[:-1]):
        order = take_along(b, order, argsort(b, target, [take_along(b, key, order, dim)], dim), dim)
    return order


def _from_key(b: Builder, key: Instruction, dtype: DType, is_descending: bool) -> Instruction:
    """Undoes `_unsigned_key`."""
    bits = key.dtype.bits
    key, top = b.apply("not", key) if is_descending else key, 1 << (bits - 1)
    if dtype.is_float:
        was_negative = b.apply("shift-right-arithmetic", b.apply("not", key), bits - 1)
        key = b.apply("xor", key, b.apply("or", was_negative, top))
    elif dtype.is_signed:
        key = b.apply("xor", key, top)
    return b.bitcast(key, dtype)


def _by_order(b: Builder, x: Instruction, target: Target) -> Instruction:
    dim, (less,) = x["dimension"], x.called
    is_long = target.has_fast_threads and x.operands[0].dims[dim] >= _SHORTEST_KEY_BY_KEY
    tests = _tests_in_turn(less.root) if is_long else [less.root]
    keys = [key for test in tests if (key := _key_of(b, test, x.operands))]
    if len(keys) == len(tests):
        order = _key_by_key(b, target, keys, dim)
    else:
        keys, comparator = _on_used_operands(b, x)
        order = argsort(b, target, keys, dim, [comparator])
    return b.one_or_tuple([take_along(b, operand, order, dim) for operand in x.operands])


def _by_values(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """Sorts the keys alone, where each element can be told from its key.

    JAX gives both zeros one key, and all NaNs another. So unless the key is the element itself,
    that is tested on the data.
    """
    (values, *others), dim, test = x.operands, x["dimension"], x.called[0].root
    dtype, length = values.dtype, values.dims[dim]
    if others or not isinstance(target, VectorTarget) or not target.sorts_in_vectors(dtype):
        return None
    if length <= _LONGEST_COUNTED:
        return None
    if not (key := _key_of(b, test, [values])) or key.dtype.bits != dtype.bits or dtype.is_complex:
        return None
    is_descending = test["direction"] == "GT"

    def by_keys(b: Builder, values: Instruction) -> Instruction:
        keys = merge_sorts.sort_keys(b, target, _unsigned_key(b, values, is_descending), dim)
        return _from_key(b, keys, dtype, is_descending)

    if test.operands[0].opcode == "parameter":
        return by_keys(b, values)
    if values.shape.size < _FEWEST_TESTED:
        return None
    operands = b.compare(key, "EQ", _unsigned_key(b, values, is_descending)), b.full(True, PRED)
    both, dims = b.binary_function("and", PRED), tuple(range(values.shape.rank))
    is_plain, args = b.make("reduce", operands, called=[both], dimensions=dims), b.tuple([values])
    ways = by_keys, lambda b, values: _by_order(b, x.clone([values]), target)
    branches = [
        b.function("sort", [args.shape], lambda b, y, way=way: b.tuple([way(b, *b.unpack(y))]))
        for way in ways
    ]
    chosen = b.make("conditional", [branch_number(b, is_plain), args, args], called=branches)
    return b.element(chosen, 0)


def expand_sort(b: Builder, x: Instruction, target: Target) -> Instruction:
    return _by_values(b, x, target) or _by_order(b, x, target)


def start_of_sort(b: Builder, x: Instruction, k: int, target: Target) -> Instruction | None:
    """The first `k` of each row by selection, and zeros after them. None if that saves little."""
    dim, (less,), dims = x["dimension"], x.called, x.operands[0].dims
    if k * _SHORTEST_CHUNK**2 > dims[dim] or dim != len(dims) - 1:
        return None
    if not (key := _key_of(b, less.root, x.operands)):
        return None
    places = _smallest(b, target, key, k)
    taken = (take_along(b, operand, places, dim) for operand in x.operands)
    return b.one_or_tuple([b.pad(each, dim, 0, dims[dim] - k) for each in taken])


def expand_top_k(b: Builder, x: Instruction, target: Target) -> Instruction:
    (operand,) = x.operands
    places = _smallest(b, target, _unsigned_key(b, operand, x["largest"]), x["k"])
    return b.tuple([take_along(b, operand, places, operand.shape.rank - 1), places])


def _smallest(b: Builder, target: Target, key: Instruction, k: int) -> Instruction:
    if k <= _LARGEST_K_BY_ROUNDS:
        return _smallest_by_rounds(b, key, k)
    return _smallest_by_sorting(b, target, key, k)


def _smallest_by_sorting(b: Builder, target: Target, key: Instruction, k: int) -> Instruction:
    """The k smallest lie in the k chunks with the smallest minima, so only those are sorted."""
    dim, rows, chunk = key.shape.rank - 1, key.dims[:-1], math.isqrt(key.dims[-1] // k)

    def first(keys: Instruction) -> Instruction:
        return b.slice(argsort(b, target, [keys], dim), dim, 0, k)

    if chunk < _SHORTEST_CHUNK:
        return first(key)
    highest, minimum = b.full(key.dtype.highest, key.dtype), b.binary_function("minimum", key.dtype)
    chunks = in_chunks(b, key, dim, chunk, highest)
    chosen = first(b.make("reduce", [chunks, highest], called=[minimum], dimensions=(dim + 1,)))
    chosen = take_along(b, chosen, first(b.bitcast(chosen, dtypes.U32)), dim)  # Ties go by place.
    dims = (*rows, k, chunk)
    starts = b.broadcast(b.apply("multiply", chosen, chunk), dims, range(dim + 1))
    places = b.reshape(b.apply("add", starts, b.iota(dims, dim + 1)), (*rows, k * chunk))
    candidates = take_along(b, b.reshape(chunks, (*rows, chunks.dims[dim] * chunk)), places, dim)
    return take_along(b, places, first(candidates), dim)


def _smallest_by_rounds(b: Builder, key: Instruction, k: int) -> Instruction:
    """Each round finds the first (key, place) that comes after the last round's."""

    def precedes(
        b: Builder, key: Instruction, place: Instruction, *other: Instruction
    ) -> Instruction:
        is_tied = b.apply("and", b.compare(key, "EQ", other[0]), b.compare(place, "LT", other[1]))
        return b.apply("or", b.compare(key, "LT", other[0]), is_tied)

    def first(b: Builder, *args: Instruction) -> Instruction:
        keeps = precedes(b, *args)
        return b.tuple([b.select(keeps, args[n], args[n + 2]) for n in (0, 1)])

    dim, found = key.shape.rank - 1, []
    everything = remaining = [key, b.iota(key.dims, dim)]
    last = [b.full(each.dtype.highest, each.dtype) for each in everything]
    reducer = b.function("first", [Shape(key.dtype), Shape(S32)] * 2, first)
    for _ in range(k):
        best = b.unpack(b.make("reduce", [*remaining, *last], called=[reducer], dimensions=(dim,)))
        found.append(b.reshape(best[1], (*key.dims[:-1], 1)))
        spread = [b.broadcast(each, key.dims, range(dim)) for each in best]
        is_later = precedes(b, *spread, *everything)
        remaining = [b.select(is_later, *pair) for pair in zip(everything, last, strict=True)]
    return b.concatenate(found, dim)
