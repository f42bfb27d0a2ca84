"""Rewriting values: the one tool behind merging, splitting and tiling axes."""

from collections.abc import Callable, Mapping, Sequence

from jax_kiln.codegen.kernel.builder import ValueBuilder
from jax_kiln.codegen.kernel.ir import Nest, Store, reachable
from jax_kiln.hlo.scalar import Index, Value

AxisMap = Callable[[Index], Index]


def builder_of(value: Value) -> ValueBuilder:
    assert isinstance(value.builder, ValueBuilder)
    return value.builder


def _rebuilt(value: Value, args: list[Value], new_axes: AxisMap) -> Value:
    b, op, attr = builder_of(value), value.op, value.attr
    if op == "load":
        return b.load(attr._replace(pinned=new_axes(attr.pinned)), value.dtype, *args)
    if op in ("reduce", "dot", "scan", "argsort"):
        return b.fold(op, args, attr._replace(axes=new_axes(attr.axes)))
    if tuple(args) == value.args:
        return value
    if op == "affine":
        return b.combine(*zip(args, attr[0], strict=True), (attr[1], 1))
    if op == "to_index":
        return b.to_index(args[0], *attr)
    if op == "select":
        return b.select(*args)
    with_limit = {"floordiv": b.divide_index, "mod": b.wrap_index, "cap": b.cap, "within": b.within}
    if op in with_limit:
        return with_limit[op](args[0], attr)
    if op in ("and", "or", "not"):
        return b.apply(op, *args)
    return b.node(op, value.dtype, tuple(args), attr)


def substitute(
    roots: Sequence[Value],
    replacements: Mapping[Value, Value],
    new_axes: AxisMap = lambda axes: axes,
) -> list[Value]:
    """`roots` with some values replaced. `new_axes` updates the axes that folds and loads list."""
    done = dict(replacements)
    for value in reachable(roots):
        if value not in done:
            done[value] = _rebuilt(value, [done[arg] for arg in value.args], new_axes)
    return [done[root] for root in roots]


def substitute_nest(
    nest: Nest, replacements: Mapping[Value, Value], new_axes: AxisMap = lambda axes: axes
) -> Nest:
    old = [value for store in nest.stores for value in store.inputs()]
    new = dict(zip(old, substitute(old, replacements, new_axes), strict=True))
    stores = [
        Store(buffer, new[offset], tuple(new[x] for x in values), mask and new[mask])
        for buffer, offset, values, mask in nest.stores
    ]
    return Nest(new_axes(nest.grid), stores, new_axes(nest.serial))


def replace_axes(nest: Nest, axes: Mapping[Value, tuple[Value, Index]]) -> Nest:
    """Replaces each key of `axes` by an index, and by that index's axes wherever it is listed."""

    def new_axes(old: Index) -> Index:
        listed = (each for axis in old for each in (axes[axis][1] if axis in axes else (axis,)))
        return tuple(dict.fromkeys(axis for axis in listed if axis.op == "axis"))

    return substitute_nest(nest, {axis: index for axis, (index, _) in axes.items()}, new_axes)
