"""Reductions and scans. Operands are the arrays, then an initial value for each."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo.dtypes import F8E8M0FNU, PRED, DType
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import (
    OPS,
    Category,
    Evaluate,
    Op,
    Signature,
    define,
    require,
    require_callees,
    require_dimensions,
)
from jax_kiln.hlo.ops.pointwise import exactly, narrow, widen
from jax_kiln.hlo.scalar import Index, KernelBuilder, Number, Value, Write
from jax_kiln.hlo.shape import Shape, one_or_tuple
from jax_kiln.support.integers import ceil_div


def monoid(reducer: Computation) -> str | None:
    """The opcode, if the reducer is one commutative, associative op on its two parameters."""
    root = reducer.root
    if root.opcode == "add" and root.dtype is F8E8M0FNU:  # It has no zero.
        return None
    if root.opcode in ("add", "multiply", "maximum", "minimum", "and", "or", "xor"):
        if len(reducer.parameters) == 2 and set(root.operands) == set(reducer.parameters):
            return root.opcode
    return None


def is_elementwise(function: Computation) -> bool:
    """Whether a function of scalars can be applied to whole arrays, one op at a time."""
    return all(
        x.opcode in ("parameter", "tuple")
        or (not x.dims and (x.opcode in ("constant", "bitcast-convert") or _is_pointwise(x)))
        for x in function.instructions
    )


def _is_pointwise(x: Instruction) -> bool:
    return OPS[x.opcode].category is Category.ELEMENTWISE


def identity(opcode: str, dtype: DType) -> Number:
    if dtype is PRED:
        return opcode in ("multiply", "minimum", "and")
    if opcode in ("maximum", "minimum"):
        if dtype.is_integer:
            return dtype.lowest if opcode == "maximum" else dtype.highest
        if not dtype.has_infinity:
            return float(dtype.finfo.min if opcode == "maximum" else dtype.finfo.max)
        extreme = -math.inf if opcode == "maximum" else math.inf
        return complex(extreme, extreme) if dtype.is_complex else extreme
    if opcode == "add" and not dtype.is_integer:
        return complex(-0.0, -0.0) if dtype.is_complex else -0.0  # 0.0 + -0.0 would lose the sign.
    return {"multiply": 1, "and": -1}.get(opcode, 0)


def inputs_and_inits(instruction: Instruction) -> tuple[list[Instruction], list[Instruction]]:
    count = len(instruction.operands) // 2
    return instruction.operands[:count], instruction.operands[count:]


def reducer_of(inputs: Sequence[Instruction]) -> Signature:
    types = [x.dtype for x in inputs]
    return 2 * types, types


def check_fold(instruction: Instruction) -> list[Instruction]:
    inputs, inits = inputs_and_inits(instruction)
    require(inputs and len(inputs) == len(inits), "it needs an initial value for each input")
    require(len({x.dims for x in inputs}) == 1, "inputs differ in shape")
    scalars = [Shape(x.dtype) for x in inputs]
    require([init.shape for init in inits] == scalars, "an initial value has the wrong shape")
    require_callees(instruction, reducer_of(inputs))
    return inputs


def reducer_work(reducer: Computation) -> float:
    return max(1, sum(OPS[each.opcode].work(each) for each in reducer.instructions))


def fold_arrays(
    reducer: Computation,
    steps: Iterable[Sequence[Array]],
    inits: Sequence[Array],
    evaluate: Evaluate,
) -> Iterable[list[Array]]:
    """The running totals, starting with `inits`. Each step is applied to whole arrays at once."""
    opcode, dtype, totals = monoid(reducer), reducer.root.dtype, list(inits)
    yield totals
    if opcode in ("add", "multiply") and (dtype.is_float or dtype.is_complex):
        exact = exactly(inits[0], dtype)
        for (term,) in steps:
            exact = getattr(np, opcode)(exact, widen(term))
            yield [narrow(exact, dtype)]
        return
    places: list[Any] = [...] if is_elementwise(reducer) else list(np.ndindex(inits[0].shape))
    for step in steps:
        args, totals = [*totals, *step], [np.empty(x.shape, x.dtype) for x in inits]
        for place in places:
            result = evaluate(reducer, [x[place] for x in args])
            for total, each in zip(totals, result if len(totals) > 1 else [result], strict=True):
                total[place] = each
        yield totals


def one_or_many(arrays: Sequence[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@define("reduce", Category.REDUCTION)
class Reduce(Op):
    """Attribute: `dimensions`."""

    def infer(self, instruction: Instruction) -> Shape:
        inputs, reduced = check_fold(instruction), instruction["dimensions"]
        require_dimensions(reduced, inputs[0].shape.rank)
        dims = tuple(n for dim, n in enumerate(inputs[0].dims) if dim not in reduced)
        return one_or_tuple([Shape(x.dtype, dims) for x in inputs])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        count, reduced = len(args) // 2, sorted(instruction["dimensions"])
        dims = instruction.shape.leaves()[0].dims
        length = math.prod(args[0].shape[dim] for dim in reduced)
        rows = [
            np.moveaxis(x, reduced, range(len(reduced))).reshape(length, *dims)
            for x in args[:count]
        ]
        inits = [np.broadcast_to(init, dims) for init in args[count:]]
        steps = ([x[n, ...] for x in rows] for n in range(length))
        *_, totals = fold_arrays(instruction.called[0], steps, inits, evaluate)
        return one_or_many(totals)

    def flops(self, instruction: Instruction) -> int:
        return sum(x.shape.size for x in inputs_and_inits(instruction)[0])

    def work(self, instruction: Instruction) -> float:
        length = math.prod(instruction.operands[0].dims[d] for d in instruction["dimensions"])
        return length * reducer_work(instruction.called[0])

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        inputs, inits = inputs_and_inits(instruction)
        reduced, source = sorted(instruction["dimensions"]), list(index)
        axes = b.axes([inputs[0].dims[dim] for dim in reduced], beside=index)
        for dim, axis in zip(reduced, axes, strict=True):
            source.insert(dim, axis)
        values = [b.read(x, source) for x in inputs]
        return b.reduce(instruction.called[0], axes, values, [b.read(x, ()) for x in inits])


@define("cumulative", Category.WHOLE)
class Cumulative(Op):
    """kiln's own: an inclusive scan along `dimension`. The initial values must be identities.

    With the attribute `kept`, only the totals with those numbers are results. With `chunk`, it
    starts afresh after so many elements.
    """

    @staticmethod
    def _kept(instruction: Instruction, totals: Sequence[Any]) -> list[Any]:
        kept = instruction.attrs.get("kept", range(len(totals)))
        require_dimensions(kept, len(totals))
        return [totals[n] for n in kept]

    def infer(self, instruction: Instruction) -> Shape:
        inputs = check_fold(instruction)
        require_dimensions([instruction["dimension"]], inputs[0].shape.rank)
        require(instruction.attrs.get("chunk", 1) > 0, "its chunks are empty")
        return one_or_tuple([x.shape for x in self._kept(instruction, inputs)])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        count, dim = len(args) // 2, instruction["dimension"]
        rows = [np.moveaxis(x, dim, 0) for x in args[:count]]
        inits = [np.broadcast_to(init, rows[0].shape[1:]) for init in args[count:]]
        places, totals = range(len(rows[0])), []
        for start in places[:: (chunk := instruction.attrs.get("chunk", len(places)))]:
            steps = ([x[n, ...] for x in rows] for n in places[start : start + chunk])
            totals += [*fold_arrays(instruction.called[0], steps, inits, evaluate)][1:]
        arrays = [np.stack(each, dim) for each in zip(*totals, strict=True)]
        return one_or_many(self._kept(instruction, arrays))

    def flops(self, instruction: Instruction) -> int:
        return sum(leaf.size for leaf in instruction.shape.leaves())

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        inputs, inits = inputs_and_inits(instruction)
        dims, dim = inputs[0].dims, instruction["dimension"]
        chunk = instruction.attrs.get("chunk", dims[dim])
        grid = b.axes([*dims[:dim], ceil_div(dims[dim], chunk), chunk, *dims[dim + 1 :]])
        index = (*grid[:dim], grid[dim] * chunk + grid[dim + 1], *grid[dim + 2 :])
        values, starts = [b.read(x, index) for x in inputs], [b.read(x, ()) for x in inits]
        totals = b.scan(instruction.called[0], grid[dim + 1], values, starts)
        kept, is_inside = self._kept(instruction, totals), b.within(index[dim], dims[dim])
        b.write(grid, [Write(leaf, index, total, is_inside) for leaf, total in enumerate(kept)])
