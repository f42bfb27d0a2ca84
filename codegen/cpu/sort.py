"""Emits stable sorts: by radix for long rows of unsigned keys, and by merging for the rest."""

import functools
from collections.abc import Callable

from jax_kiln.codegen.cpu.llvm import Function, scalar_type
from jax_kiln.codegen.cpu.memory import Lanes
from jax_kiln.codegen.cpu.nests import NestEmitter
from jax_kiln.codegen.cpu.schedule import MOST_TASKS
from jax_kiln.codegen.cpu.scratch import Scratch
from jax_kiln.codegen.kernel.ir import Access, Nest, Store, volume
from jax_kiln.codegen.kernel.substitution import builder_of, substitute_nest
from jax_kiln.hlo.dtypes import S32, DType
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

_SHORTEST_FOR_RADIX = 96
_ELEMENTS_PER_TASK = 1024


def _get(f: Function, scalar: str, array: str, position: str) -> str:
    return f.emit(f"load {scalar}, ptr {f.advance(array, scalar, position)}")


def _set(f: Function, scalar: str, array: str, position: str, value: str) -> None:
    f.do(f"store {scalar} {value}, ptr {f.advance(array, scalar, position)}")


def _write_radix_sort(f: Function, dtype: DType) -> None:
    """One byte at a time from the lowest, skipping bytes that all keys share."""
    key_type, counts = scalar_type(dtype), f.stack_slot(256 * 4)
    arrays = [("ptr", name) for name in ("%keys", "%places", "%spare_keys", "%spare_places")]
    with f.loop(0, dtype.bits, 8, arrays) as digits:
        keys, places, new_keys, new_places = digits.carried

        def counter_of(key: str) -> str:
            wide = key if dtype.bits == 64 else f.emit(f"zext {key_type} {key} to i64")
            return f.emit(f"and i64 {f.emit(f'lshr i64 {wide}, {digits.counter}')}, 255")

        def count_one(key: str) -> str:
            digit = counter_of(key)
            count = _get(f, "i32", counts, digit)
            _set(f, "i32", counts, digit, f.emit(f"add i32 {count}, 1"))
            return f.emit(f"zext i32 {count} to i64")

        with f.loop(0, 256, 8) as each:
            f.do(f"store <8 x i32> zeroinitializer, ptr {f.advance(counts, 'i32', each.counter)}")
        with f.loop(0, "%length") as each:
            earlier = count_one(_get(f, key_type, keys, each.counter))
        differs = f.emit(f"icmp ne i64 {earlier}, {f.emit('sub i64 %length, 1')}")
        with f.when(differs):
            with f.loop(0, 256, carried=[("i32", "0")]) as each:
                count = _get(f, "i32", counts, each.counter)
                _set(f, "i32", counts, each.counter, each.carried[0])
                each.following = [f.emit(f"add i32 {each.carried[0]}, {count}")]
            with f.loop(0, "%length") as each:
                key = _get(f, key_type, keys, each.counter)
                position = count_one(key)
                _set(f, key_type, new_keys, position, key)
                _set(f, "i32", new_places, position, _get(f, "i32", places, each.counter))
        swaps = zip((new_keys, new_places, keys, places), digits.carried, strict=True)
        digits.following = [f.emit(f"select i1 {differs}, ptr {x}, ptr {y}") for x, y in swaps]
    f.do(f"ret ptr {digits.following[1]}")


def _merge_sort(
    f: Function, places: str, spare: str, length: int, is_less: Callable[[str, str], str]
) -> str:
    """Bottom up and without branches. Returns which of the two arrays holds the result."""
    with f.loop(0, (length - 1).bit_length(), carried=[("ptr", places), ("ptr", spare)]) as rounds:
        source, target = rounds.carried
        run = f.emit(f"shl i64 1, {rounds.counter}")
        with f.loop(0, length, f.emit(f"shl i64 {run}, 1")) as pair:
            middle = f.smaller(f.emit(f"add i64 {pair.counter}, {run}"), length)
            end = f.smaller(f.emit(f"add i64 {middle}, {run}"), length)
            heads = [("i64", pair.counter), ("i64", middle)]
            with f.loop(pair.counter, end, carried=heads) as merge:
                places_read = (f.smaller(head, length - 1) for head in merge.carried)
                left, right = (_get(f, "i32", source, place) for place in places_read)
                left_is_done = f.emit(f"icmp eq i64 {merge.carried[0]}, {middle}")
                right_remains = f.emit(f"icmp ne i64 {merge.carried[1]}, {end}")
                right_is_first = f.emit(f"and i1 {right_remains}, {is_less(right, left)}")
                takes_right = f.emit(f"or i1 {left_is_done}, {right_is_first}")
                _set(f, "i32", target, merge.counter, f.select(takes_right, "i32", right, left, 1))
                step = f.emit(f"zext i1 {takes_right} to i64")
                stay = f.emit(f"xor i64 {step}, 1")
                moves = zip(merge.carried, (stay, step), strict=True)
                merge.following = [f.emit(f"add i64 {head}, {by}") for head, by in moves]
        rounds.following = [target, source]
    return rounds.following[0]


def _sort_row(e: NestEmitter, sort: Value, scratch: Scratch) -> str:
    """Returns a pointer to the permutation."""
    f, (axis,), less = e.f, sort.attr.axes, sort.attr.combiner
    columns = [*sort.args, axis.to(S32)]
    buffers = [scratch.buffer(axis.extent * column.dtype.itemsize) for column in columns]
    stores = [Store(buffer, axis, (x,)) for buffer, x in zip(buffers, columns, strict=True)]
    e.emit(Nest((axis,), stores))
    *keys, places = map(e.buffer, buffers)
    spare, dtype = e.buffer(scratch.buffer(4 * axis.extent)), sort.args[0].dtype
    if less is None and axis.extent >= _SHORTEST_FOR_RADIX:
        parameters = "ptr %keys, ptr %places, ptr %spare_keys, ptr %spare_places, i64 %length"
        write = functools.partial(_write_radix_sort, dtype=dtype)
        helper = f.unit.helper(f"radix_sort_{dtype}", "ptr", parameters, write)
        spare_keys = e.buffer(scratch.buffer(axis.extent * dtype.itemsize))
        arrays = ", ".join(f"ptr {each}" for each in (keys[0], places, spare_keys, spare))
        return f.emit(f"call ptr {helper}({arrays}, i64 {axis.extent})")

    def is_less(*pair: str) -> str:
        positions = [Lanes(f.emit(f"zext i32 {place} to i64")) for place in pair]
        args = [
            e.memory.load(array, key.dtype, at).name
            for at in positions
            for array, key in zip(keys, sort.args, strict=True)
        ]
        if less:
            return e.combine(less, args, 1)[0]
        return f.emit(f"icmp ult {scalar_type(dtype)} {args[0]}, {args[1]}")

    return _merge_sort(f, places, spare, axis.extent, is_less)


def emit_sort(e: NestEmitter, nest: Nest, result: Value, scratch: Scratch) -> int:
    """`result` is the permutation, as the nest uses it. Returns the number of tasks."""
    f, (sort,) = e.f, result.args
    (axis,) = sort.attr.axes
    rows = [each for each in nest.grid if each is not axis]
    count = volume(rows)
    per_task = max(ceil_div(_ELEMENTS_PER_TASK, axis.extent), ceil_div(count, MOST_TASKS))
    first = f.emit(f"mul i64 %task, {per_task}")
    with f.loop(first, f.smaller(f.emit(f"add i64 {first}, {per_task}"), count)) as row:
        e.bind_point(rows, row.counter)
        pointer, buffer = _sort_row(e, sort, scratch), scratch.buffer(0)
        e.buffers[buffer] = pointer
        permutation = builder_of(axis).load(Access(buffer), S32, axis)
        e.emit(Nest((axis,), substitute_nest(nest, {result: permutation}).stores))
    return ceil_div(count, per_task)
