"""A nest's values, sorted by the loop body that computes them."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest, sibling_folds, volume
from jax_kiln.hlo.dtypes import INDEX
from jax_kiln.hlo.scalar import Value

_WITHOUT_COST = ("constant", "result", "bitcast", "load", "reduce", "dot")


def fold_inputs(fold: Value) -> tuple[Value, ...]:
    """The arguments of a fold that change from step to step."""
    return fold.args if fold.op == "dot" else fold.args[: len(fold.args) // 2]


def fold_inits(fold: Value) -> tuple[Value, ...]:
    return (fold.args[0].like(0),) if fold.op == "dot" else fold.args[len(fold.args) // 2 :]


def is_arithmetic(value: Value) -> bool:
    return value.dtype is not INDEX and value.op not in _WITHOUT_COST


class Region(NamedTuple):
    """The grid's body, or the body of one reduction loop. The two may share values."""

    values: set[Value]
    operations: collections.Counter[int]
    """How many arithmetic operations depend on each set of axes."""
    loads: list[Value]
    folds: list[Value]
    """The reductions that it uses. One stands for all that share its loop."""


class Regions:
    def __init__(self, nest: Nest) -> None:
        self.values = nest.values()
        self.siblings = sibling_folds(self.values)
        self.main = self._region(value for store in nest.stores for value in store.inputs())
        self.of_fold = {
            fold: self._region(value for sibling in group for value in sibling.args)
            for fold, group in self.siblings.items()
            if fold is group[0]
        }
        folded = (axis for fold in self.of_fold for axis in fold.attr.axes)
        self.axes = list(dict.fromkeys([*nest.grid, *folded]))

    def _region(self, roots: Iterable[Value]) -> Region:
        seen = set(roots)
        pending = list(seen)
        while pending:
            value = pending.pop()
            if value not in self.siblings:
                pending += [arg for arg in value.args if arg not in seen]
                seen.update(value.args)
        ordered = sorted(seen, key=lambda value: value.number)
        operations = collections.Counter(value.free for value in ordered if is_arithmetic(value))
        folds = dict.fromkeys(self.siblings[x][0] for x in ordered if x in self.siblings)
        return Region(seen, operations, [x for x in ordered if x.op == "load"], list(folds))

    def trips(self, free: int) -> int:
        """How many different values something that depends on these axes takes."""
        return volume([axis for axis in self.axes if axis.free & free])
