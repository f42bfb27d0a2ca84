"""Sums as the program has them: one pass over the positions for each stage of statistics."""

import itertools
from collections.abc import Container, Sequence

from jax_kiln.codegen.families.shared.attention.pattern import Total
from jax_kiln.codegen.families.shared.attention.task import Task
from jax_kiln.codegen.kernel.substitution import substitute
from jax_kiln.codegen.kernel.values import Load, Reduce, Result, only
from jax_kiln.codegen.target import TileTarget
from jax_kiln.hlo.ir import post_order
from jax_kiln.hlo.scalar import Value


def _needed(t: Task, totals: Sequence[Total], known: Container[Value] = ()) -> list[Value]:
    """What their summands are computed from, as far down as what is in a tile or is `known`."""

    def inputs(x: Value) -> Sequence[Value]:
        return () if x in known or x in t.places or isinstance(x, Result) else x.args

    return post_order(map(t.summand, totals), inputs)


def _worth_keeping(t: Task, now: Sequence[Total], later: Sequence[Total]) -> list[Value]:
    """The last values made from products that both `now` and `later` need."""
    products, position = {x.result for x in t.attention.products}, t.attention.positions[-1]
    scores: set[Value] = set()
    for x in _needed(t, now):
        was_kept = x in t.places and x.free & position.free and x is not position
        if x in products or was_kept or not scores.isdisjoint(x.args):
            scores.add(x)
    return [x for x in _needed(t, later, scores) if x in scores and x not in t.places]


def _whole_rows(t: Task, kept: list[Value], later: Sequence[Total], made: list[Load]) -> list[Load]:
    """For each of `kept`, a tile that was `made` and will not be read again, or a new one."""
    taken, tiles = {t.places.get(x) for x in _needed(t, later, kept)}, list[Load]()
    for x in kept:
        free = (tile for tile in made if tile.dtype is x.dtype and tile not in (*taken, *tiles))
        tiles.append(next(free, None) or t.tile(x.dtype, t.step, t.column, t.row))
    made += [tile for tile in tiles if tile not in made]
    return tiles


def _accumulated(t: Task, total: Total, summand: Value) -> Value:
    """A statistic, with this block folded in."""
    b, (identity,), combiner = t.builder, total.fold.inits, total.fold.combiner
    new = t.is_new.where(summand, identity)
    fold = b.fold(Reduce, (new, identity), (t.column,), combiner, False)
    args = t.sums[total], b.result(fold, 0, identity.dtype)
    return substitute(combiner.results, dict(zip(combiner.formals, args, strict=True)))[0]


def _turns(t: Task, totals: Sequence[Total]) -> list[Sequence[Total]]:
    """A CPU does all totals in one nest, where they share their values. On a GPU values are shared
    anyway, and a product that is done before the next scores are made leaves them its registers."""
    if not isinstance(t.target, TileTarget):
        return [totals]
    return [[x] for x in sorted(totals, key=lambda x: len(only(Result, _needed(t, [x]))))]


def _pass(t: Task, totals: Sequence[Total], kept: dict[Value, Load]) -> None:
    summands = {x: t.summand(x) for x in totals}
    tiles = {x: kept.get(y) or t.tile(y.dtype, t.column, t.row) for x, y in summands.items()}
    t.start(totals)
    for _ in t.blocks():
        products: dict[Value, Value] = {}
        for turn in _turns(t, totals):
            products |= t.score([x for x in _needed(t, turn) if x not in products])
            stores = dict[Load, Value]()
            for total in turn:
                value = t.placed(summands[total], products)
                stores[tiles[total]] = t.is_new.where(value, 0) if total.factor else value
            stores |= {tile: t.placed(value, products) for value, tile in kept.items()}
            t.assign(stores.items(), t.column)
            t.assign((t.sums[x], _accumulated(t, x, tiles[x])) for x in turn if not x.factor)
            for total in (x for x in turn if x.factor):
                t.weigh(total, tiles[total])


def sum_in_stages(t: Task, keeps_scores: bool) -> None:
    totals, before = sorted(t.attention.totals, key=lambda x: x.stage), dict(t.places)
    made: list[Load] = []
    for stage, group in itertools.groupby(totals, lambda x: x.stage):
        now, later = list(group), [x for x in totals if x.stage > stage]
        values = _worth_keeping(t, now, later) if keeps_scores else []
        kept = dict(zip(values, _whole_rows(t, values, later, made), strict=True))
        _pass(t, now, kept)
        t.places |= kept
    t.places = before
