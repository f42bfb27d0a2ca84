"""Gives a nest the axes that suit its memory accesses, whatever the program's dimensions were."""

import itertools

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, replace_axes
from jax_kiln.codegen.kernel.values import (
    Affine,
    Fold,
    Quotient,
    Reduce,
    Remainder,
    only,
    terms,
    volume,
)
from jax_kiln.hlo.dtypes import INDEX
from jax_kiln.hlo.scalar import Index, Value


def simplify_axes(nest: Nest) -> Nest:
    """Splits axes that are divided, then merges those that always move together."""
    while split := _find_split(nest):
        axis, minor_extent = split
        b = builder_of(axis)
        major, minor = b.new_axis(axis.extent // minor_extent), b.new_axis(minor_extent)
        nest = replace_axes(nest, {axis: (major * minor_extent + minor, (major, minor))})
    merges: dict[Value, tuple[Value, Index]] = {}
    for run in _mergeable_runs(nest):
        b = builder_of(run[0])
        merged = b.new_axis(volume(run))
        # In every index the run appears as one flat number times the last axis's coefficient.
        merges |= {axis: (merged if axis is run[-1] else b.index(0), (merged,)) for axis in run}
    return replace_axes(nest, merges) if merges else nest


def _fixed_axes(folds: list[Fold]) -> set[Value]:
    """Only a reduction means the same however its axes are cut and joined."""
    return {axis for fold in folds if not isinstance(fold, Reduce) for axis in fold.axes}


def _find_split(nest: Nest) -> tuple[Value, int] | None:
    folds = only(Fold, nest.values)
    ours = {*nest.grid, *(axis for fold in folds for axis in fold.axes)}
    ours -= _fixed_axes(folds)
    for value in nest.values:
        if isinstance(value, (Quotient, Remainder)):
            for axis, coefficient in terms(value.args[0])[0].items():
                period, rest = divmod(value.divisor, abs(coefficient))
                is_even = not rest and 1 < period < axis.extent and axis.extent % period == 0
                if is_even and axis in ours:
                    return axis, period
    return None


def _mergeable_runs(nest: Nest) -> list[list[Value]]:
    folds = only(Fold, nest.values)
    lists = dict.fromkeys([nest.grid, *(x.axes for x in folds), *zip(_fixed_axes(folds))])
    if all(len(axes) < 2 for axes in lists):
        return []
    indices = {store.offset for store in nest.stores}
    for value in nest.values:
        if not isinstance(value, Affine):
            indices.update(arg for arg in value.args if arg.dtype is INDEX)
    sums = [terms(index)[0] for index in indices]

    def can_merge(major: Value, minor: Value) -> bool:
        in_step = all(each.get(major, 0) == each.get(minor, 0) * minor.extent for each in sums)
        return in_step and all((major in axes) == (minor in axes) for axes in (*lists, nest.serial))

    runs: list[list[Value]] = []
    taken: set[Value] = set()
    for axes in lists:
        for major, minor in itertools.pairwise(axes):
            extends = bool(runs) and runs[-1][-1] is major
            if minor not in taken and (extends or major not in taken) and can_merge(major, minor):
                if not extends:
                    runs.append([major])
                runs[-1].append(minor)
                taken.update((major, minor))
    return runs
