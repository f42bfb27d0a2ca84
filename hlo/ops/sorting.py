"""Sorting. Every sort is stable."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo.dtypes import PRED, S32, U8
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import (
    Category,
    Evaluate,
    Op,
    define,
    require,
    require_callees,
    require_dimensions,
)
from jax_kiln.hlo.ops.comparisons import total_order_of
from jax_kiln.hlo.ops.movement import replaced
from jax_kiln.hlo.ops.reduction import one_or_many
from jax_kiln.hlo.scalar import KernelBuilder, Value, Write
from jax_kiln.hlo.shape import Shape, one_or_tuple, tuple_shape
from jax_kiln.support.integers import ceil_div


def _check_keys(instruction: Instruction, keys: Sequence[Instruction]) -> None:
    require(len({x.dims for x in keys}) == 1, "operands differ in shape")
    require_dimensions([instruction["dimension"]], keys[0].shape.rank)
    if instruction.called or instruction.opcode == "sort":
        require_callees(instruction, ([x.dtype for x in keys for _ in "lr"], [PRED]))
    else:
        kinds = ("unsigned",) if instruction.opcode == "argsort" else ("unsigned", "signed")
        require(len(keys) == 1 and keys[0].dtype.kind in kinds, "it needs a comparator")


def _order(instruction: Instruction, keys: Sequence[Array], evaluate: Evaluate) -> Array:
    dim = instruction["dimension"]
    if not instruction.called:
        return np.argsort(keys[0], dim, stable=True)
    rows = [np.moveaxis(x, dim, -1) for x in keys]
    order = np.empty(rows[0].shape, np.intp)

    def compare(row: tuple[int, ...], i: int, j: int) -> int:
        return -int(evaluate(instruction.called[0], [x[row][n] for x in rows for n in (i, j)]))

    for row in np.ndindex(order.shape[:-1]):
        key = functools.cmp_to_key(functools.partial(compare, row))
        order[row] = sorted(range(keys[0].shape[dim]), key=key)
    return np.moveaxis(order, -1, dim)


@define("sort", Category.EXPANDED)
class Sort(Op):
    """Attribute: `dimension`. The comparator takes each operand's two elements in turn."""

    def infer(self, instruction: Instruction) -> Shape:
        _check_keys(instruction, instruction.operands)
        return one_or_tuple([x.shape for x in instruction.operands])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        order = _order(instruction, args, evaluate)
        return one_or_many([np.take_along_axis(x, order, instruction["dimension"]) for x in args])


@define("topk", Category.EXPANDED, 1)
class TopK(Op):
    """The `k` `largest` (or smallest) along the last dimension in total order, and their places."""

    def infer(self, instruction: Instruction) -> Shape:
        (x,) = instruction.operands
        require(x.dims and 0 <= instruction["k"] <= x.dims[-1], "k is out of range")
        dims = (*x.dims[:-1], instruction["k"])
        return tuple_shape([Shape(x.dtype, dims), Shape(S32, dims)])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        dtype = instruction.operands[0].dtype
        keys = total_order_of(args[0]) if dtype.is_float else args[0].astype(dtype.wide.numpy)
        order = np.argsort(~keys if instruction["largest"] else keys, stable=True)
        order = order[..., : instruction["k"]]
        return np.take_along_axis(args[0], order, -1), order.astype(np.int32)


@define("argsort", Category.WHOLE)
class Argsort(Op):
    """kiln's own: the permutation that sorts. With no comparator, the one key is unsigned."""

    def infer(self, instruction: Instruction) -> Shape:
        _check_keys(instruction, instruction.operands)
        return Shape(S32, instruction.operands[0].dims)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return _order(instruction, args, evaluate).astype(np.int32)

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        grid = b.axes(instruction.dims)
        keys = [b.read(x, grid) for x in instruction.operands]
        less = instruction.called[0] if instruction.called else None
        b.write(grid, [Write(0, grid, b.argsort(less, grid[instruction["dimension"]], keys))])


def _is_less(
    b: KernelBuilder, less: Sequence[Computation], x: list[Value], y: list[Value]
) -> Value:
    if not less:
        return x[0] < y[0]
    return b.call(less[0], [value for pair in zip(x, y, strict=True) for value in pair])[0]


@define("merge-runs", Category.WHOLE)
class MergeRuns(Op):
    """kiln's own: one round of a merge sort in which all elements move at once, for GPUs.

    Operands are keys, then one payload. Sorted runs of `run` elements along `dimension` are merged
    `ways` at a time: an element's new place is the number of elements that must precede it.
    """

    def infer(self, instruction: Instruction) -> Shape:
        _check_keys(instruction, instruction.operands[:-1])
        require(min(instruction["run"], instruction["ways"]) > 0, "it has nothing to merge")
        return tuple_shape(x.shape for x in instruction.operands)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        dim, merged = instruction["dimension"], instruction["run"] * instruction["ways"]
        cuts = range(merged, args[0].shape[dim], merged)
        groups = zip(*(np.split(x, cuts, dim) for x in args[:-1]), strict=True)
        orders = [_order(instruction, keys, evaluate) + n * merged for n, keys in enumerate(groups)]
        return tuple(np.take_along_axis(x, np.concatenate(orders, dim), dim) for x in args)

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        *keys, payload = instruction.operands
        dim, run, ways = instruction["dimension"], instruction["run"], instruction["ways"]
        grid, length = b.axes(payload.dims), payload.dims[dim]
        own = [b.read(x, grid) for x in keys]

        def precedes(position: Value, is_earlier: Value) -> Value:
            other = [b.read(x, replaced(grid, dim, position)) for x in keys]
            is_before = _is_less(b, instruction.called, other, own)
            is_tied = ~_is_less(b, instruction.called, own, other)
            return b.within(position, length) & (is_before | (is_tied & is_earlier))

        here, first = grid[dim], grid[dim] // (run * ways) * (run * ways)
        place = (first + here % run).to(S32)
        for step in range(1, ways):
            start = first + (here // run + step) % ways * run
            is_earlier, count = start.to(S32) < (here // run * run).to(S32), b.constant(0, S32)
            for jump in [*(1 << bit for bit in reversed(range(run.bit_length() - 1))), 1]:
                probe = start + b.clamped_index(count + (jump - 1), 0, run - 1)
                count = precedes(probe, is_earlier).where(count + jump, count)
            place += count
        target = replaced(grid, dim, b.clamped_index(place, 0, length - 1))
        values = [*own, b.read(payload, grid)]
        b.write(grid, [Write(leaf, target, value) for leaf, value in enumerate(values)])


@define("radix-pass", Category.WHOLE, 3)
class RadixPass(Op):
    """kiln's own: moves unsigned keys and a payload, both [rows, length], into one digit's order.

    The digit starts at bit `shift`. Each `block` of a row is sorted by it, and an element then goes
    to its rank plus its entry in the third operand, which is [rows, blocks, digits].
    """

    def infer(self, instruction: Instruction) -> Shape:
        keys, payload, bases = instruction.operands
        require(keys.dtype.kind == "unsigned" and bases.dtype is S32, "wrong types")
        require(keys.shape.rank == 2 and keys.dims == payload.dims, "operands differ in shape")
        require(instruction["block"] > 0 and bases.shape.rank == 3, "it has no blocks")
        blocks = ceil_div(keys.dims[1], instruction["block"])
        require(bases.dims[:2] == (keys.dims[0], blocks), "it needs bases for each block")
        require(bases.dims[2] in (1 << n for n in range(9)), "a digit has 0 to 8 bits")
        return tuple_shape([keys.shape, payload.shape])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        (keys, payload, bases), size = args, instruction["block"]
        digits = (keys.astype(np.uint64) >> instruction["shift"]) % bases.shape[2]
        results = np.zeros_like(keys), np.zeros_like(payload)
        for row, block in np.ndindex(bases.shape[:2]):
            order = block * size + np.argsort(digits[row, block * size :][:size], stable=True)
            places = bases[row, block, digits[row, order]] + np.arange(len(order))
            for result, x in zip(results, args, strict=False):
                result[row, places.clip(0, keys.shape[1] - 1)] = x[row, order]
        return results

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        (keys, payload, bases), size = instruction.operands, instruction["block"]
        row, block, rank = grid = b.axes([*bases.dims[:2], size])
        length, highest, shift = keys.dims[1], bases.dims[2] - 1, int(instruction["shift"])

        def digit_of(key: Value) -> Value:
            return (key >> shift).to(U8) & highest

        is_inside = b.within(block * size + rank, length)
        digit = is_inside.where(digit_of(b.read(keys, (row, block * size + rank))), highest)
        source = (
            row,
            block * size + b.clamped_index(b.argsort(None, rank, [digit]).to(S32), 0, size - 1),
        )
        key = b.read(keys, source)
        base = b.read(bases, (row, block, b.clamped_index(digit_of(key).to(S32), 0, highest)))
        target = row, b.clamped_index(base + rank.to(S32), 0, length - 1)
        values = key, b.read(payload, source)
        b.write(grid, [Write(leaf, target, x, is_inside) for leaf, x in enumerate(values)])
