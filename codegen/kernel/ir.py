"""Kernels, and the operations that their values are made of.

A value is a tile over the axes that it depends on. How axes become loops, vector lanes, threads or
GPU blocks is not said here: that is a schedule, and each back end chooses its own.

| `op` | `args` | `attr` |
| --- | --- | --- |
| `axis` | | a tag that tells axes of one extent apart |
| `affine` | indices | (their coefficients, a constant) |
| `floordiv`, `mod` | an index, never negative | the divisor |
| `cap` | an index | its upper limit |
| `to_index` | an integer, already within the value's bounds | |
| `within` | an index | the size that it is tested against |
| `constant` | | the number |
| `load` | offset, and perhaps a mask; where that fails, the value is 0 | `Access` |
| `reduce`, `scan` | values, then initial values | `Fold` |
| `dot` | left and right factor | `Fold` |
| `argsort` | keys | `Fold`, whose combiner (if any) is the comparator |
| `result` | one of the last four | which of its results |
| `formal` | | its position among a combiner's arguments |
| `library` | arguments | the function's name |
| `convert`, `bitcast`, `select`, `rarely`, and the primitives of `ScalarBuilder.apply` | | |
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.scalar import Index, Value


class Buffer(NamedTuple):
    """Memory as a kernel sees it. A complex array is twice as many real numbers."""

    dtype: DType
    size: int


class Access(NamedTuple):
    buffer: int
    pinned: Index = ()
    """Axes whose iterations write to the buffer, so that the load may not move out of them."""


class Combiner(NamedTuple):
    """A closed function: `results` depend only on `formals` and constants."""

    formals: tuple[Value, ...]
    results: tuple[Value, ...]


class Fold(NamedTuple):
    axes: Index
    combiner: Combiner | None
    ordered: bool = False
    tiled: str = ""
    """For a dot that should run as a matrix product, its precision."""
    is_softmax: bool = False
    """For a dot: its left factor stands for its own softmax along `axes`."""


class Store(NamedTuple):
    buffer: int
    offset: Value
    values: tuple[Value, ...]
    """Neighbours in memory: one, or the two parts of a complex number."""
    mask: Value | None = None

    def inputs(self) -> list[Value]:
        return [self.offset, *self.values, *([self.mask] if self.mask else [])]


@dataclasses.dataclass
class Nest:
    """Stores done at each point of a grid. At one point, every load comes before any store."""

    grid: Index
    stores: list[Store]
    serial: Index = ()
    """Axes along which two points may touch the same element, and so must take turns."""

    def values(self) -> list[Value]:
        return reachable(value for store in self.stores for value in store.inputs())


@dataclasses.dataclass
class Kernel:
    """Nests that write different elements. Buffers are the operands, then the results."""

    buffers: list[Buffer]
    operand_count: int
    nests: list[Nest]


def reachable(roots: Iterable[Value]) -> list[Value]:
    """`roots` and all that they are computed from, arguments first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for arg in pending.pop().args:
            if arg not in seen:
                seen.add(arg)
                pending.append(arg)
    return sorted(seen, key=lambda value: value.number)


def varying(axes: Iterable[Value]) -> Index:
    """Without those of extent 1, which are the constant 0."""
    return tuple([axis for axis in axes if axis.op == "axis"])


def mask_of(axes: Iterable[Value]) -> int:
    mask = 0
    for axis in axes:
        mask |= axis.free
    return mask


def volume(axes: Iterable[Value]) -> int:
    return math.prod(axis.extent for axis in axes)


def reads_what_it_writes(nest: Nest, values: Iterable[Value]) -> bool:
    """Whether it loads from an offset that it stores to, and so may be run in place."""
    offsets = {store.offset + n for store in nest.stores for n in range(len(store.values))}
    return any(value.op == "load" and value.args[0] in offsets for value in values)


def needs_wide_indices(values: Iterable[Value]) -> bool:
    """Whether 32 bits might overflow. The margin leaves room for partial sums and for padding."""
    return any(max(-value.low, value.high) >= 1 << 30 for value in values)


def terms(index: Value) -> tuple[dict[Value, int], int]:
    """An index as coefficients and a constant."""
    if index.op != "affine":
        return {index: 1}, 0
    return dict(zip(index.args, index.attr[0], strict=True)), index.attr[1]


def stride(index: Value, axis: Value) -> int | None:
    """How far a step along `axis` moves `index`; None if that is not always the same."""
    if not index.free & axis.free:
        return 0
    coefficients, _ = terms(index)
    if any(term.free & axis.free and term is not axis for term in coefficients):
        return None
    return coefficients[axis]


def sibling_folds(values: Sequence[Value]) -> dict[Value, list[Value]]:
    """For each reduction, those that can share its loop: same axes, same place, independent."""
    stages: dict[Value, int] = {}
    groups: dict[tuple[object, ...], list[Value]] = {}
    siblings = {}
    for value in values:
        is_fold = value.op in ("reduce", "dot")
        stages[value] = is_fold + max([stages[arg] for arg in value.args], default=0)
        if is_fold:
            key = (value.attr.axes, value.attr.ordered, value.free, stages[value])
            siblings[value] = groups.setdefault(key, [])
            siblings[value].append(value)
    return siblings
