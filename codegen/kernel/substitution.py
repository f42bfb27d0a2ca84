"""Rewriting values: the one tool behind merging, splitting and tiling axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_kiln.codegen.kernel.builder import ValueBuilder
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.values import (
    Affine,
    Cap,
    Constant,
    Convert,
    Fold,
    Load,
    Primitive,
    Quotient,
    Reduce,
    Remainder,
    Select,
    ToIndex,
    Within,
    reachable,
    varying,
)
from jax_kiln.hlo.dtypes import INDEX
from jax_kiln.hlo.scalar import Index, Value

AxisMap = Callable[[Index], Index]
Rule = Callable[[Value], Value]
Placing = Callable[[int, Value], tuple[int, Value]]
"""From the buffer and offset of a load or store, to its new ones."""


def builder_of(value: Value) -> ValueBuilder:
    assert isinstance(value.builder, ValueBuilder)
    return value.builder


def field_names(kind: type[Value]) -> tuple[str, ...]:
    """What an operation has besides its type and arguments."""
    return kind.__match_args__[len(Value.__match_args__) :]


def fields_of(value: Value) -> list[Any]:
    return [getattr(value, name) for name in field_names(type(value))]


def rebuilt(value: Value, args: list[Value], new_axes: AxisMap = lambda axes: axes) -> Value:
    """The same operation on other arguments, simplified anew."""
    b = builder_of(value)
    match value:
        case Load(buffer=buffer, pinned=pinned):
            return b.load(buffer, value.dtype, args[0], (*args, None)[1], new_axes(pinned))
        case Fold(axes=axes):
            return b.fold(type(value), args, new_axes(axes), *fields_of(value)[1:])
        case _ if tuple(args) == value.args:
            return value
        case Affine(coefficients=coefficients, constant=constant):
            return b.combine(*zip(args, coefficients, strict=True), (constant, 1))
        case Primitive(opcode=opcode):
            return b.apply(opcode, *args)
        case Select():
            return b.select(*args)
        case Convert() if args[0].dtype is INDEX and args[0].low == args[0].high:
            return b.constant(args[0].low, value.dtype)
        case Convert() if isinstance(args[0], Constant) and not args[0].dtype.is_float:
            return args[0].to(value.dtype)
        case ToIndex(first=first, last=last):
            return b.to_index(args[0], first, last)
        case Quotient(divisor=divisor):
            return args[0] // divisor
        case Remainder(divisor=divisor):
            return args[0] % divisor
        case Cap(limit=limit):
            return b.cap(args[0], limit)
        case Within(size=size):
            return b.within(args[0], size)
    return b.node(type(value), value.dtype, tuple(args), *fields_of(value))


def substitute(
    roots: Sequence[Value],
    replacements: Mapping[Value, Value],
    new_axes: AxisMap = lambda axes: axes,
    rule: Rule | None = None,
) -> list[Value]:
    """`roots` with some values replaced, and each of the others then passed through `rule`.

    `new_axes` updates the axes that folds and loads list. Inside a reduction whose axes it leaves
    alone, those are the reduction's own, and are not replaced.
    """
    done = dict(replacements)
    for value in reachable(roots):
        if value not in done:
            args = [done[arg] for arg in value.args]
            if isinstance(value, Reduce) and new_axes(value.axes) == value.axes:
                if any(axis in replacements for axis in value.axes):
                    outer = {old: x for old, x in replacements.items() if old not in value.axes}
                    args = substitute(value.args, outer, new_axes, rule)
            new = rebuilt(value, args, new_axes)
            done[value] = rule(new) if rule else new
    return [done[root] for root in roots]


def substitute_nest(
    nest: Nest,
    replacements: Mapping[Value, Value],
    new_axes: AxisMap = lambda axes: axes,
    rule: Rule | None = None,
) -> Nest:
    new = dict(zip(nest.roots, substitute(nest.roots, replacements, new_axes, rule), strict=True))
    stores = [
        Store(buffer, new[offset], tuple(new[x] for x in values), mask and new[mask])
        for buffer, offset, values, mask in nest.stores
    ]
    return Nest(new_axes(nest.grid), stores, new_axes(nest.serial))


def replace_axes(nest: Nest, axes: Mapping[Value, tuple[Value, Index]]) -> Nest:
    """Replaces each key of `axes` by an index, and by that index's axes wherever it is listed."""

    def new_axes(old: Index) -> Index:
        listed = (each for axis in old for each in (axes[axis][1] if axis in axes else (axis,)))
        return varying(dict.fromkeys(listed))

    return substitute_nest(nest, {axis: index for axis, (index, _) in axes.items()}, new_axes)


def moving(place: Placing) -> Rule:
    def moved(x: Value) -> Value:
        if not isinstance(x, Load):
            return x
        buffer, offset = place(x.buffer, x.offset)
        return builder_of(x).load(buffer, x.dtype, offset, x.mask, x.pinned)

    return moved


def move_accesses(nest: Nest, place: Placing) -> Nest:
    nest = substitute_nest(nest, {}, rule=moving(place))
    stores = [Store(*place(x.buffer, x.offset), x.values, x.mask) for x in nest.stores]
    return Nest(nest.grid, stores, nest.serial)
