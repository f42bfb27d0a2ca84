"""Finds the mask, and the condition under which the positions that it hides add nothing.

That depends on the data: a row that is masked throughout has equal weights everywhere.
"""

import functools
import operator
from typing import NamedTuple

from jax_kiln.codegen.families.shared.attention.pattern import Attention, Total, down_to_results
from jax_kiln.codegen.families.shared.attention.softmax import opcode_of
from jax_kiln.codegen.kernel.substitution import substitute
from jax_kiln.codegen.kernel.values import Convert, Primitive, Result, Select, mask_of, only
from jax_kiln.hlo.scalar import Value


class Mask(NamedTuple):
    condition: Value
    when_visible: bool
    """What the condition is at a visible position."""
    is_harmless: Value
    """Whether a hidden position would leave every total as it is. It needs no product."""

    @property
    def is_visible(self) -> Value:
        return self.condition if self.when_visible else ~self.condition


class _Hidden:
    def __init__(self, a: Attention) -> None:
        self.a, self.products = a, {product.result for product in a.products}
        self.is_zero = functools.cache(self._is_zero)

    def has_product(self, x: Value) -> bool:
        return not self.products.isdisjoint(down_to_results([x]))

    def is_cheap(self, x: Value) -> bool:
        """Whether it is the same for all rows or for all positions."""
        is_square = x.free & self.a.row.free and x.free & mask_of(self.a.positions)
        return not is_square and not self.has_product(x)

    def _is_zero(self, x: Value) -> Value | None:
        """Zero times anything counts as zero: that is the liberty which skipping takes."""
        if self.is_cheap(x):
            return x.widened().eq(0)
        match x:
            case Primitive(opcode="mul"):
                known = [each for each in map(self.is_zero, x.args) if each]
                return functools.reduce(operator.or_, known) if known else None
            case Primitive(opcode="div", args=(top, bottom)) if self.is_cheap(bottom):
                return (zero := self.is_zero(top)) and zero & (abs(bottom) > 0)
            case Primitive(opcode="add" | "sub", args=(p, q)) | Select(args=(_, p, q)):
                first, second = self.is_zero(p), self.is_zero(q)
                return first and second and first & second
            case Primitive(opcode="neg") | Convert():
                return self.is_zero(x.args[0])
        return None

    def is_harmless(self, total: Total, hidden: Value) -> Value | None:
        if opcode_of(total) == "max" and self.is_cheap(hidden):
            return hidden <= total.result
        return self.is_zero(hidden) if opcode_of(total) == "add" else None


def find_mask(a: Attention) -> Mask | None:
    analysis, summands = _Hidden(a), [total.summand for total in a.totals]
    results: dict[Value, Value] = {x: x for x in only(Result, down_to_results(summands))}
    selects = only(Select, down_to_results(summands))
    for select in sorted(selects, key=lambda x: not x.args[0].free & a.row.free):
        condition, *choices = select.args
        if not condition.free & a.positions[-1].free or only(Result, down_to_results([condition])):
            continue
        sides = list(map(analysis.has_product, choices))
        if sides[0] == sides[1]:
            continue
        hidden = substitute(summands, results | {condition: condition.like(sides[1])})
        known = [each for each in map(analysis.is_harmless, a.totals, hidden) if each]
        if len(known) == len(a.totals):
            return Mask(condition, sides[0], functools.reduce(operator.and_, known))
    return None
