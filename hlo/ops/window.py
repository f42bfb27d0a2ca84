"""Sliding windows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_kiln.hlo.dtypes import PRED
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require, require_callees
from jax_kiln.hlo.ops import reduction
from jax_kiln.hlo.ops.movement import Padding, pad_array, padded_size, undilate
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value
from jax_kiln.hlo.shape import Dims, Shape, one_or_tuple


class Window(NamedTuple):
    """A window along one dimension."""

    size: int = 1
    stride: int = 1
    padding_low: int = 0
    padding_high: int = 0
    window_dilation: int = 1
    base_dilation: int = 1
    window_reversal: bool = False

    @property
    def padding(self) -> Padding:
        return Padding(self.padding_low, self.padding_high, self.base_dilation - 1)

    def positions(self, size: int) -> int:
        """How many positions it takes over `size` elements."""
        reach = max((self.size - 1) * self.window_dilation + 1, 0)
        room = padded_size(size, self.padding)
        return (room - reach) // self.stride + 1 if room >= max(reach, 1) else 0


def window_counts(window: Sequence[Window], dims: Sequence[int]) -> Dims:
    require(len(window) == len(dims), "it needs a window for each dimension")
    for each in window:
        positive = min(each.stride, each.window_dilation, each.base_dilation) > 0
        require(positive and each.size >= 0, "window strides and dilations must be positive")
    return tuple(map(Window.positions, window, dims))


def window_source(
    b: KernelBuilder,
    window: Sequence[Window],
    dims: Sequence[int],
    at: Sequence[Value],
    taps: Index,
) -> tuple[list[Value], Value]:
    """The input position under a tap of the window `at`, and whether it is a real element."""
    source, present = [], b.constant(True, PRED)
    for each, size, position, tap in zip(window, dims, at, taps, strict=True):
        padded = position * each.stride + tap * each.window_dilation - each.padding_low
        inside, is_there = undilate(padded, each.base_dilation, size)
        source.append(inside)
        present &= is_there
    return source, present


def window_taps(x: Array, fill: Any, window: Sequence[Window]) -> Iterator[Array]:
    """For each tap in row-major order, what lies under it at every position of the window."""
    counts = window_counts(window, x.shape)
    if 0 in counts:
        yield from [np.zeros(counts, x.dtype)] * math.prod(each.size for each in window)
        return
    padded = pad_array(x, fill, [each.padding for each in window])
    for taps in np.ndindex(*(each.size for each in window)):
        starts = [tap * each.window_dilation for tap, each in zip(taps, window, strict=True)]
        places = [
            s + np.arange(n) * w.stride for s, n, w in zip(starts, counts, window, strict=True)
        ]
        yield np.asarray(padded[np.ix_(*places)])


@define("reduce-window", Category.REDUCTION)
class ReduceWindow(Op):
    """Attribute: `window`. Padding and the holes of a dilated base hold the initial value."""

    def infer(self, instruction: Instruction) -> Shape:
        inputs = reduction.check_fold(instruction)
        require(all(each.size for each in instruction["window"]), "the window is empty")
        dims = window_counts(instruction["window"], inputs[0].dims)
        return one_or_tuple([Shape(x.dtype, dims) for x in inputs])

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        count, dims = len(args) // 2, instruction.shape.leaves()[0].dims
        taps = [window_taps(args[n], args[count + n], instruction["window"]) for n in range(count)]
        inits = [np.broadcast_to(init, dims) for init in args[count:]]
        steps = zip(*taps, strict=True)
        *_, totals = reduction.fold_arrays(instruction.called[0], steps, inits, evaluate)
        return reduction.one_or_many(totals)

    def flops(self, instruction: Instruction) -> int:
        return int(self.work(instruction)) * instruction.shape.leaves()[0].size

    def work(self, instruction: Instruction) -> float:
        taps: int = math.prod(each.size for each in instruction["window"])
        return taps * reduction.reducer_work(instruction.called[0])

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        inputs, init_operands = reduction.inputs_and_inits(instruction)
        window, inits = instruction["window"], [b.read(x, ()) for x in init_operands]
        taps = b.axes([each.size for each in window], beside=index)
        source, present = window_source(b, window, inputs[0].dims, index, taps)
        values = [
            present.where(b.read(x, source), init) for x, init in zip(inputs, inits, strict=True)
        ]
        # JAX's max-pool derivatives rely on ties going to the first element.
        return b.reduce(instruction.called[0], taps, values, inits, ordered=True)


@define("select-and-scatter", Category.EXPANDED, 3)
class SelectAndScatter(Op):
    """Operands: input, source, initial value. Calls: select, scatter. Attribute: `window`."""

    def infer(self, instruction: Instruction) -> Shape:
        x, source, init = instruction.operands
        require(window_counts(instruction["window"], x.dims) == source.dims, "wrong source shape")
        require(init.shape == Shape(source.dtype), "the initial value has the wrong shape")
        require_callees(instruction, ([x.dtype] * 2, [PRED]), reduction.reducer_of([source]))
        return Shape(init.dtype, x.dims)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        x, source, init = args
        select, scatter = instruction.called
        places = list(window_taps(np.arange(x.size).reshape(x.shape), -1, instruction["window"]))
        values, result = x.reshape(-1), np.full(x.size, init)
        for at in np.ndindex(source.shape):
            chosen: Any = -1
            for place in (each[at] for each in places if each[at] >= 0):
                if chosen < 0 or not evaluate(select, [values[chosen], values[place]]):
                    chosen = place
            if chosen >= 0:
                result[chosen] = evaluate(scatter, [result[chosen], source[at]])
        return result.reshape(x.shape)
