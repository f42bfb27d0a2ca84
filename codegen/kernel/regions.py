"""A nest's values, sorted by the loop body that computes them."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.values import (
    Bitcast,
    Constant,
    Library,
    Load,
    Rarely,
    Reduce,
    Result,
    Scan,
    in_order,
    mask_of,
    only,
    volume,
)
from jax_kiln.hlo.dtypes import INDEX
from jax_kiln.hlo.scalar import Index, Value


def is_arithmetic(value: Value) -> bool:
    is_free = isinstance(value, (Constant, Result, Bitcast, Load, Reduce))
    return value.dtype is not INDEX and not is_free


class Region(NamedTuple):
    """The grid's body, or the body of one reduction loop. The two may share values."""

    values: set[Value]
    operations: collections.Counter[int]
    """How many arithmetic operations depend on each set of axes."""
    loads: list[Load]
    calls: list[Library]
    """Those that are always made."""
    folds: list[Reduce]
    """The reductions that it uses. One stands for all that share its loop."""


def _siblings(values: Sequence[Value]) -> dict[Value, list[Reduce]]:
    """For each reduction, those that can share its loop: same axes, same place, independent."""
    stages: dict[Value, int] = {}
    groups: dict[tuple[object, ...], list[Reduce]] = {}
    siblings: dict[Value, list[Reduce]] = {}
    for value in values if only(Reduce, values) else ():
        stages[value] = max([stages[arg] for arg in value.args], default=0)
        if isinstance(value, Reduce):
            stages[value] += 1
            key = (value.axes, value.is_ordered, value.free, stages[value])
            siblings[value] = groups.setdefault(key, [])
            siblings[value].append(value)
    return siblings


class Regions:
    def __init__(self, grid: Index, roots: Iterable[Value], values: Sequence[Value]) -> None:
        self.siblings = _siblings(values)
        self.main = self._region(roots)
        self.scans = only(Scan, self.main.values)
        self.of_fold = {
            group[0]: self._region(value for sibling in group for value in sibling.args)
            for fold, group in self.siblings.items()
            if fold is group[0]
        }
        folded = (axis for fold in self.of_fold for axis in fold.axes)
        self.axes = list(dict.fromkeys([*grid, *folded]))

    def _region(self, roots: Iterable[Value]) -> Region:
        seen = set(roots)
        pending = list(seen)
        while pending:
            value = pending.pop()
            if value not in self.siblings:
                pending += [arg for arg in value.args if arg not in seen]
                seen.update(value.args)
        ordered = sorted(seen, key=in_order)
        operations = collections.Counter(value.free for value in ordered if is_arithmetic(value))
        folds = dict.fromkeys(self.siblings[x][0] for x in ordered if x in self.siblings)
        rare = {x.args[1] for x in only(Rarely, ordered)}
        calls = [x for x in only(Library, ordered) if x not in rare]
        return Region(seen, operations, only(Load, ordered), calls, list(folds))

    def nested(self, fold: Reduce) -> list[Reduce]:
        """The reductions in its loop. The others that it uses come before it."""
        return [x for x in self.of_fold[fold].folds if x.free & mask_of(fold.axes)]

    @functools.cached_property
    def outermost(self) -> list[Reduce]:
        nested = {x for fold in self.of_fold for x in self.nested(fold)}
        return [fold for fold in self.of_fold if fold not in nested]

    def trips(self, free: int) -> int:
        """How many different values something that depends on these axes takes."""
        return volume([axis for axis in self.axes if axis.free & free])
