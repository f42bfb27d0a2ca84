"""Questions about a program's statements, and rewriting them, before they have tilings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Axis, Load, only, reachable, terms
from jax_kiln.codegen.loops.ir import (
    Compute,
    For,
    If,
    Statement,
    While,
    bodies_of,
    values_of,
    walk,
    with_bodies,
)
from jax_kiln.hlo.scalar import Index, Value

_MOST_UNPOLLED_TRIPS = 1024


class Touch(NamedTuple):
    """A load or a store."""

    buffer: int
    offset: Value
    mask: Value | None
    is_store: bool


def loads(values: Sequence[Value]) -> list[Touch]:
    return [Touch(x.buffer, x.offset, x.mask, False) for x in only(Load, values)]


def touches(statement: Statement) -> list[Touch]:
    """Its own, loads first, and not those in a body."""
    if not isinstance(statement, Compute):
        return loads(reachable(values_of(statement)))
    stores = (Touch(x.buffer, x.offset, x.mask, True) for x in statement.nest.stores)
    return [*loads(statement.nest.values), *stores]


def whole_axes(touch: Touch, size: int, own: Sequence[Value]) -> Index | None:
    """If it goes once through all of its buffer, along axes among `own`: those, outermost first."""
    coefficients, constant = terms(touch.offset)
    axes, covered = sorted(coefficients, key=coefficients.__getitem__), 1
    for axis in axes:
        if not isinstance(axis, Axis) or axis not in own or coefficients[axis] != covered:
            return None
        covered *= axis.extent
    return tuple(reversed(axes)) if covered == size and not constant and not touch.mask else None


def with_nests(
    body: Sequence[Statement], write: Callable[[Nest], list[Statement]]
) -> list[Statement]:
    """Each nest is replaced by what is written for it, in the program's order."""
    written: list[Statement] = []
    for s in body:
        if isinstance(s, Compute):
            written += write(s.nest)
        else:
            written.append(with_bodies(s, [with_nests(each, write) for each in bodies_of(s)]))
    return written


def polling(s: Statement, is_wanted: bool = False) -> Statement:
    """A loop looks at the cancel flag if it may run for long, or `is_wanted` to."""
    if isinstance(s, For):
        is_long = s.axis.extent > _MOST_UNPOLLED_TRIPS or any(
            isinstance(x, For) for x in walk(s.body)
        )
        return dataclasses.replace(s, polls=is_long or is_wanted)
    return dataclasses.replace(s, polls=True) if isinstance(s, While) else s


def relocated(
    body: Sequence[Statement], homes: Mapping[int, tuple[int, Value | int]]
) -> list[Statement]:
    """Some buffers' elements are then in other buffers, from some offset on."""

    def moved(x: Value) -> Value:
        if not isinstance(x, Load) or x.buffer not in homes:
            return x
        buffer, start = homes[x.buffer]
        return builder_of(x).load(buffer, x.dtype, x.offset + start, x.mask, x.pinned)

    def statement(s: Statement) -> Statement:
        if isinstance(s, (While, If)):
            s = dataclasses.replace(s, condition=substitute([s.condition], {}, rule=moved)[0])
        if not isinstance(s, Compute):
            return with_bodies(s, [relocated(each, homes) for each in bodies_of(s)])
        if not any(each.buffer in homes for each in touches(s)):
            return s
        nest, stores = substitute_nest(s.nest, {}, rule=moved), []
        for store in nest.stores:
            buffer, start = homes.get(store.buffer, (store.buffer, 0))
            stores.append(store._replace(buffer=buffer, offset=store.offset + start))
        return Compute(dataclasses.replace(nest, stores=stores))

    return list(map(statement, body))
