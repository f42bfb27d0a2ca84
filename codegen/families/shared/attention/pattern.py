"""Recognises a nest of sums over positions, of scores that are made from products."""

from collections.abc import Iterable
from typing import NamedTuple

from jax_kiln.codegen.kernel.blocks import flattened
from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.substitution import builder_of, fields_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import (
    Dot,
    Fold,
    Reduce,
    Result,
    mask_of,
    only,
    reachable,
    volume,
)
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.ir import post_order
from jax_kiln.hlo.scalar import Index, Value

WIDEST_HEAD = 256  # A block keeps whole rows of its factors and of its sums.


class Score(NamedTuple):
    """A score: for a row and a position, the sum over `depth` of their two factors."""

    result: Value
    of_row: Value
    of_position: Value
    depth: Value
    precision: str


class Total(NamedTuple):
    """For each row, a fold of `summand` over the positions: a statistic, or a product."""

    result: Value
    fold: Reduce
    summand: Value
    factor: Value | None
    """In a product, what the summand weighs."""
    features: Index
    stage: int
    """How many statistics it has to wait for, one after the other."""


class Attention(NamedTuple):
    nest: Nest
    batch: Index
    row: Value
    positions: Index
    """The last is the longest."""
    products: list[Score]
    totals: list[Total]
    target: Target


def down_to_results(roots: Iterable[Value]) -> list[Value]:
    """What `roots` are computed from, without looking into folds."""
    return post_order(roots, lambda x: () if isinstance(x, Result) else x.args)


def _is_product(fold: Fold) -> bool:
    is_shallow = isinstance(fold, Dot) and bool(fold.precision) and volume(fold.axes) <= WIDEST_HEAD
    return is_shallow and not only(Fold, reachable(fold.args))


def _with_common_axes(nest: Nest, folds: list[Reduce]) -> tuple[Nest, Index] | None:
    """All folds get the same new axes, and all products one new axis for each depth."""
    extents, b = sorted(axis.extent for axis in folds[0].axes), builder_of(folds[0])
    positions = tuple(map(b.new_axis, extents))
    by_size: dict[int, Value] = {}
    renamed: dict[Value, Value] = {}
    for fold in folds:
        axes = sorted(fold.axes, key=lambda axis: axis.extent)
        if [axis.extent for axis in axes] != extents:
            return None
        own: dict[Value, Value] = dict(zip(axes, positions, strict=True))
        inner = renamed | own
        for result in only(Result, down_to_results(fold.inputs)):
            if isinstance(dot := result.fold, Dot) and result not in renamed:
                flat, parts = flattened(dot.axes)
                depth = by_size.setdefault(flat.extent, flat)
                parts = dict(zip(parts, substitute([*parts.values()], {flat: depth}), strict=True))
                x, y = substitute(dot.args, own | parts)
                inner[result] = b.sum_of_products(x, y, (depth,), dot.precision)
        new = b.fold(type(fold), substitute(fold.args, inner), positions, *fields_of(fold)[1:])
        renamed[b.result(fold, 0, fold.inits[0].dtype)] = b.result(new, 0, fold.inits[0].dtype)
    return substitute_nest(nest, renamed), positions


def _product(result: Result, positions: int) -> Score | None:
    dot = result.fold
    assert isinstance(dot, Dot)
    of_row, of_position = sorted(dot.args, key=lambda x: bool(x.free & positions))
    if of_row.free & positions or not of_position.free & positions or result.dtype is not F32:
        return None
    return Score(result, of_row, of_position, dot.axes[0], dot.precision)


def _total(result: Result, grid: Index, stages: dict[Value, int]) -> Total | None:
    fold = result.fold
    assert isinstance(fold, Reduce)
    summand, *factors = sorted(fold.inputs, key=lambda x: not only(Fold, reachable([x])))
    earlier = [x for x in only(Result, down_to_results([summand])) if x in stages]
    if only(Fold, reachable(factors)) or mask_of(earlier) & mask_of(fold.axes):
        return None
    features = tuple(axis for axis in grid if axis.free & fold.free & ~summand.free)
    fits = features and volume(features) <= WIDEST_HEAD and result.dtype is F32
    if isinstance(fold, Dot) and not fits:
        return None
    stages[result] = max((stages[x] + 1 for x in earlier), default=0)
    return Total(result, fold, summand, (*factors, None)[0], features, stages[result])


def _narrowed(totals: list[Total], nest: Nest) -> list[Total]:
    """Without the features along which some other total is stored: tasks have to split those."""
    spread = 0
    for store in nest.stores:
        made = down_to_results(store.values)
        own = mask_of(axis for x in totals if x.result in made for axis in x.features)
        spread |= store.offset.free & ~own
    return [
        x._replace(features=tuple(y for y in x.features if not y.free & spread)) for x in totals
    ]


def match(nest: Nest, target: Target) -> Attention | None:
    folds = only(Fold, nest.values)
    outer = [fold for fold in only(Reduce, folds) if not _is_product(fold)]
    if len(outer) in (0, len(folds)) or len(only(Reduce, folds)) < len(folds) or nest.serial:
        return None
    if any(len(fold.inits) > 1 or not only(Dot, reachable(fold.args)) for fold in outer):
        return None
    if any(_is_product(x.fold) for x in only(Result, down_to_results(nest.roots))):
        return None
    if not (renamed := _with_common_axes(nest, outer)):
        return None
    (nest, positions), stages = renamed, dict[Value, int]()
    results = only(Result, nest.values)
    found_products = [_product(x, mask_of(positions)) for x in results if x.fold.axes != positions]
    found_totals = [_total(x, nest.grid, stages) for x in results if x.fold.axes == positions]
    products, totals = list(filter(None, found_products)), list(filter(None, found_totals))
    totals = _narrowed(totals, nest)
    if len(products) + len(totals) < len(results) or any(
        x.factor and not x.features for x in totals
    ):
        return None
    kept = mask_of(total.summand for total in totals)
    weighed = (x.factor for x in totals if x.factor)
    own = ~mask_of([*weighed, *(x.of_position for x in products)])
    rows = [x for x in nest.grid if all(x.free & own & each.of_row.free for each in products)]
    is_per_row = all(x.summand.free == kept and not mask_of(x.features) & kept for x in totals)
    is_tiled = all(x.of_position.free & positions[-1].free for x in products)
    if not (rows and is_per_row and is_tiled):
        return None
    row = max(rows, key=lambda axis: axis.extent)
    features = mask_of(axis for total in totals for axis in total.features)
    batch = tuple(axis for axis in nest.grid if not axis.free & features and axis is not row)
    return Attention(nest, batch, row, positions, products, totals, target)
