"""Index arithmetic. Every index knows its bounds, which is what lets most of it cancel."""

import math
from collections.abc import Iterable
from typing import Any

from jax_kiln.codegen.kernel.values import (
    Affine,
    Axis,
    Cap,
    Constant,
    Operation,
    Quotient,
    Remainder,
    ToIndex,
    Within,
    in_order,
    terms,
)
from jax_kiln.hlo.dtypes import INDEX, PRED, DType
from jax_kiln.hlo.scalar import Number, Value


class IndexBuilder:
    """The part of the builder that makes values unique and keeps indices in their simplest form."""

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Any] = {}
        self._axis_count = 0
        self._sums: dict[tuple[tuple[Value | int, int], ...], Value] = {}
        self._quotients: dict[tuple[Value, int], Value] = {}
        """Sums ask for the quotient of each remainder in them, which would be exponential."""

    def constant(self, number: Number, dtype: DType) -> Value:
        raise NotImplementedError

    def node(
        self, kind: type[Operation], dtype: DType, args: tuple[Value, ...], *fields: Any
    ) -> Operation:
        """The one value with these parts, exactly as given."""
        key = (kind, dtype, args, fields)
        value: Operation | None = self._values.get(key)
        if value is None:
            value = self._values[key] = kind(self, dtype, args, *fields)  # type: ignore[arg-type]
            value.number = len(self._values)
            for arg in args:
                value.free |= arg.free
        return value

    def _bounded(
        self, kind: type[Value], args: tuple[Value, ...], low: int, high: int, *fields: Any
    ) -> Value:
        if low == high and (kind is not Affine or args):
            return self.index(low)
        value = self.node(kind, INDEX, args, *fields)
        value.low, value.high = low, high
        return value

    def index(self, position: int) -> Value:
        known = self._values.get((Affine, INDEX, (), ((), position)))
        return known or self._bounded(Affine, (), position, position, (), position)

    def axis(self, extent: int, tag: int) -> Value:
        axis: Value | None = self._values.get((Axis, INDEX, (), (extent, tag)))
        if axis:
            return axis
        axis = self._bounded(Axis, (), 0, extent - 1, extent, tag)
        if isinstance(axis, Axis):
            axis.free = 1 << self._axis_count
            self._axis_count += 1
        return axis

    def new_axis(self, extent: int) -> Value:
        """An axis that nothing uses yet."""
        return self.axis(extent, -1 - len(self._values))

    def affine(self, coefficients: dict[Value, int], constant: int) -> Value:
        """`coefficients` maps indices that are not sums themselves."""
        while (remainder := self._recombinable(coefficients)) is not None:
            # q * d * c + r * c is x * c, where q and r are the quotient and remainder of x by d.
            scale, (whole,) = coefficients.pop(remainder), remainder.args
            divisor = remainder.divisor
            for index, factor in (
                (whole, scale),
                (self.divide_index(whole, divisor), -scale * divisor),
            ):
                parts, offset = terms(index)
                constant += offset * factor
                for part, coefficient in parts.items():
                    coefficients[part] = coefficients.get(part, 0) + coefficient * factor
        args = tuple(sorted(filter(coefficients.get, coefficients), key=in_order))
        factors = tuple([coefficients[x] for x in args])
        if factors == (1,) and not constant:
            return args[0]
        low = high = constant
        for x, factor in zip(args, factors, strict=True):
            low += factor * (x.low if factor > 0 else x.high)
            high += factor * (x.high if factor > 0 else x.low)
        return self._bounded(Affine, args, low, high, factors, constant)

    def _recombinable(self, coefficients: dict[Value, int]) -> Remainder | None:
        for x, coefficient in coefficients.items():
            if isinstance(x, Remainder) and coefficient:
                quotient, _ = terms(self.divide_index(x.args[0], x.divisor))
                scale = coefficient * x.divisor
                if all(coefficients.get(q) == c * scale for q, c in quotient.items()):
                    return x
        return None

    def combine(self, *parts: tuple[Value | int, int]) -> Value:
        """The sum of index * factor over `parts`."""
        if (known := self._sums.get(parts)) is None:
            known = self._sums[parts] = self._sum(parts)
        return known

    def _sum(self, parts: Iterable[tuple[Value | int, int]]) -> Value:
        coefficients: dict[Value, int] = {}
        constant = 0
        for index, factor in parts:
            if isinstance(index, int):
                constant += index * factor
            elif isinstance(index, Affine):
                constant += index.constant * factor
                for x, coefficient in zip(index.args, index.coefficients, strict=True):
                    coefficients[x] = coefficients.get(x, 0) + coefficient * factor
            else:
                coefficients[index] = coefficients.get(index, 0) + factor
        return self.affine(coefficients, constant)

    def _split(self, index: Value, divisor: int) -> tuple[Value, Value]:
        """(q, r) with index = q * divisor + r, where r starts within [0, divisor)."""
        coefficients, constant = terms(index)
        whole = {x: c // divisor for x, c in coefficients.items() if c % divisor == 0}
        rest = self.affine({x: c for x, c in coefficients.items() if c % divisor}, constant)
        carry = rest.low // divisor
        return self.affine(whole, carry), self.combine((rest, 1), (carry, -divisor))

    def _common_step(self, index: Value, divisor: int) -> tuple[int, Value, Value] | None:
        """(g, q, r) with index = q * g + r and r within [0, g), for a factor g of `divisor`."""
        steps = {math.gcd(c, divisor) for c in terms(index)[0].values()} - {1}
        for step in sorted(steps, reverse=True):
            quotient, rest = self._split(index, step)
            if rest.high < step:
                return step, quotient, rest
        return None

    def divide_index(self, index: Value, divisor: int) -> Value:
        if divisor == 1:
            return index
        if (index, divisor) not in self._quotients:
            self._quotients[index, divisor] = self._quotient(index, divisor)
        return self._quotients[index, divisor]

    def _quotient(self, index: Value, divisor: int) -> Value:
        whole, rest = self._split(index, divisor)
        if rest.high < divisor:
            return whole
        if isinstance(rest, Quotient):
            quotient = self.divide_index(rest.args[0], rest.divisor * divisor)
        elif common := self._common_step(rest, divisor):
            quotient = self.divide_index(common[1], divisor // common[0])
        else:
            quotient = self._bounded(Quotient, (rest,), 0, rest.high // divisor, divisor)
        return self.combine((whole, 1), (quotient, 1))

    def wrap_index(self, index: Value, divisor: int) -> Value:
        _, rest = self._split(index, divisor)
        if rest.high < divisor:
            return rest
        if isinstance(rest, Remainder) and rest.divisor % divisor == 0:
            return self.wrap_index(rest.args[0], divisor)
        if common := self._common_step(rest, divisor):
            step, quotient, small = common
            return self.combine((self.wrap_index(quotient, divisor // step), step), (small, 1))
        return self._bounded(Remainder, (rest,), 0, divisor - 1, divisor)

    def cap(self, index: Value, limit: int) -> Value:
        """min(index, limit)."""
        if index.high <= limit:
            return index
        return self._bounded(Cap, (index,), min(index.low, limit), limit, limit)

    def to_index(self, integer: Value, low: int, high: int) -> Value:
        if isinstance(integer, Constant):
            return self.index(int(integer.literal))
        return self._bounded(ToIndex, (integer,), low, high, low, high)

    def within(self, index: Value, size: int) -> Value:
        if index.high < 0 or index.low >= size:
            return self.constant(False, PRED)
        if index.low >= 0 and index.high < size:
            return self.constant(True, PRED)
        return self.node(Within, PRED, (index,), size)
