"""The cheapest series of collectives from one sharding to another."""

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.cost.model import memory_seconds, transfer_seconds
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.shape import Shape
from jax_kiln.hlo.sharding import WHOLE, Sharding, Split, are_independent, joined


class Move(NamedTuple):
    """`kind` is a collective's opcode, or one of these: "slice" keeps a part of the shard, "mask"
    keeps it in one term only, and "place" makes it a term of a larger shard."""

    kind: str
    result: Sharding
    across: Split = WHOLE
    """What tells apart the devices that work together."""
    coarser: int = 0
    """The dimension that is in fewer parts afterwards."""
    finer: int = 0


class Resharding(NamedTuple):
    seconds: float
    moves: tuple[Move, ...]


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _nests(size: int, coarse: Split, fine: Split) -> bool:
    """Whether fine parts make up coarse ones. With padding that is not always so."""
    fits = fine.size_of_part(size) * (fine.ways // coarse.ways) == coarse.size_of_part(size)
    return fits or coarse == WHOLE


class _Moves:
    def __init__(self, shape: Shape, goal: Sharding, manual: Split, device_count: int) -> None:
        self.dims, self.goal = shape.dims, goal
        self.manual, self.device_count = manual, device_count

    def after(self, now: Sharding) -> Iterator[Move]:
        yield from self._change_terms(now)
        for dim in range(len(self.dims)):
            yield from self._refine(now, dim)
            yield from self._coarsen(now, dim)
        has_same_terms = now[1:] == self.goal[1:]
        if has_same_terms and [s.ways for s in now.dims] == [s.ways for s in self.goal.dims]:
            yield Move("collective-permute", self.goal)

    def _is_valid(self, sharding: Sharding) -> bool:
        return are_independent([self.manual, *sharding.splits])

    def _change_terms(self, now: Sharding) -> Iterator[Move]:
        terms, wanted = now.unreduced, self.goal.unreduced
        if now[1:] == self.goal[1:]:
            return
        is_same_kind = now.reduction == self.goal.reduction
        changed = self.goal._replace(dims=now.dims)
        if terms == WHOLE or (is_same_kind and wanted.determines(terms)):
            if self._is_valid(changed):
                yield Move("mask", changed)
        elif is_same_kind and terms.determines(wanted):
            yield Move("all-reduce", changed, terms)
        if terms != WHOLE:
            yield Move("all-reduce", now.reduced(), terms)

    def _refine(self, now: Sharding, dim: int) -> Iterator[Move]:
        split, wanted = now.dims[dim], self.goal.dims[dim]
        if wanted.ways % split.ways:
            return
        spare = joined([self.manual, *now.splits]).replicas(self.device_count)
        for ways in _divisors(wanted.ways // split.ways)[1:]:
            factors = [wanted.major(split.ways * ways).minor(ways)]
            factors += [spare.major(ways)] if spare.ways % ways == 0 else []
            for factor in factors:
                finer = now.with_dim(dim, split.then(factor))
                if not _nests(self.dims[dim], split, finer.dims[dim]):
                    continue
                if self._is_valid(finer):
                    yield Move("slice", finer, factor, finer=dim)
                elif factor.unordered() == now.unreduced:
                    yield Move("reduce-scatter", finer.reduced(), factor, finer=dim)

    def _coarsen(self, now: Sharding, dim: int) -> Iterator[Move]:
        split = now.dims[dim]
        for ways in _divisors(split.ways)[1:] if split != self.goal.dims[dim] else ():
            coarse, factor = split.major(split.ways // ways), split.minor(ways)
            if not _nests(self.dims[dim], coarse, split):
                continue
            gathered = now.with_dim(dim, coarse)
            yield Move("all-gather", gathered, factor, coarser=dim)
            is_same_kind = now.unreduced == WHOLE or now.reduction == self.goal.reduction
            if is_same_kind and self.goal.unreduced.determines(factor):
                terms = now.unreduced.then(factor)
                yield Move("place", gathered.with_terms(terms, self.goal.reduction), factor, dim)
            for other, size in enumerate(self.dims):
                fine = now.dims[other].then(factor)
                is_wanted = other != dim and self.goal.dims[other].ways % fine.ways == 0
                if is_wanted and _nests(size, now.dims[other], fine):
                    yield Move("all-to-all", gathered.with_dim(other, fine), factor, dim, other)


def _seconds(target: Target, shape: Shape, before: Sharding, move: Move) -> float:
    if move.kind in ("slice", "mask", "place"):
        return memory_seconds(target, move.result.local_shape(shape).nbytes)
    members = move.across.ways // (move.result.unreduced.ways if move.kind == "all-reduce" else 1)
    return transfer_seconds(target, move.kind, before.local_shape(shape).nbytes, max(members, 2))


@functools.lru_cache(4096)
def plan(
    target: Target, shape: Shape, start: Sharding, goal: Sharding, manual: Split, device_count: int
) -> Resharding:
    """Dijkstra's search. Devices in different parts of `manual` never exchange anything."""
    moves, ties = _Moves(shape, goal, manual, device_count), itertools.count()
    pending, seen = [(0.0, next(ties), start, Resharding(0.0, ()))], set[Sharding]()
    while True:
        _, _, now, so_far = heapq.heappop(pending)
        if now == goal:
            return so_far
        for move in moves.after(now) if now not in seen else ():
            seconds = so_far.seconds + _seconds(target, shape, now, move)
            longer = Resharding(seconds, (*so_far.moves, move))
            heapq.heappush(pending, (longer.seconds, next(ties), move.result, longer))
        seen.add(now)
