"""Choosing how to share out one op's work.

As in an einsum, each dimension of an op's operands and result is named by a factor, and dimensions
with one name are split alike. None names a dimension that must stay whole. A factor that the
result lacks is folded away, so splitting it leaves each device with one term of the result.
"""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.model import work_seconds
from jax_kiln.codegen.partitioning.shards import (
    Operands,
    Preference,
    ShardBuilder,
    ShardedArray,
    total_ways,
)
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.sharding import WHOLE, Sharding, Split, are_independent, joined

Names = Sequence[Hashable | None]


class Choice(NamedTuple):
    operands: list[Sharding]
    result: Sharding

    def shards(self, b: ShardBuilder, operands: Operands) -> list[Instruction]:
        return [b.shard(x, sharding) for x, sharding in zip(operands, self.operands, strict=True)]


@dataclasses.dataclass
class ShardedFactors:
    operands: Sequence[Names]
    result: Names
    reduction: str = "add"
    must_divide: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    """For factors that allow no padding, their sizes."""
    shifted: Collection[Hashable] = ()
    """Factors whose elements move. Where an operand has all of one, it is best left so."""

    def _splits(
        self, requests: Iterable[tuple[Names, Sharding]], manual: Split
    ) -> dict[Hashable, Split]:
        """Grants each request in turn, as far as it agrees with those before and with `manual`."""
        splits: dict[Hashable, Split] = {}
        for names, sharding in requests:
            for name, split in zip(names, sharding.dims, strict=True):
                have = splits.get(name, WHOLE)
                is_finer = split.ways % have.ways == 0 and split.major(have.ways) == have
                if name is None or split == have or not is_finer:
                    continue
                is_even = self.must_divide.get(name, 0) % split.ways == 0
                if is_even and are_independent([manual, *(splits | {name: split}).values()]):
                    splits[name] = split
        return splits

    def _choice(self, splits: dict[Hashable, Split], operands: Operands) -> Choice:
        def sharding(names: Names, have: Sharding | None = None) -> Sharding:
            dims = [splits.get(name, WHOLE) for name in names]
            for dim, name in enumerate(names):
                if have and name in self.shifted and have.dims[dim] == WHOLE:
                    dims[dim] = WHOLE
            return Sharding(tuple(dims))

        terms = joined(split for name, split in splits.items() if name not in self.result)
        pairs = zip(self.operands, operands, strict=True)
        result = sharding(self.result).with_terms(terms, self.reduction)
        return Choice([sharding(names, x.sharding) for names, x in pairs], result)

    def choose(
        self, b: ShardBuilder, x: Instruction, operands: Operands, preferred: Preference
    ) -> Choice:
        """Tries letting the result have its way, and letting each operand."""
        requests = list(zip(self.operands, (each.sharding for each in operands), strict=True))
        requests = [request for request in requests if not request[1].reduced().is_replicated]
        last = [(self.result, preferred)] if preferred else []
        orders = [last + requests, last + requests[::-1], last] if preferred else []
        orders += [[request, *requests, *last] for request in requests[:4]] or [[]]
        candidates = {
            tuple(s.items()): s for s in (self._splits(x, b.manual) for x in orders)
        }.values()
        return cheapest(
            b, x, operands, preferred, [self._choice(each, operands) for each in candidates]
        )


def cheapest(
    b: ShardBuilder,
    x: Instruction,
    operands: Operands,
    preferred: Preference,
    choices: Sequence[Choice],
) -> Choice:
    def seconds(choice: Choice) -> float:
        result = ShardedArray(x.shape.leaves()[0], choice.result, x)
        moves = [
            *zip(operands, choice.operands, strict=True),
            (result, preferred or choice.result.reduced()),
        ]
        work = work_seconds(b.target, x) / total_ways(choice.result.splits)
        return work + sum(b.seconds_to_reshard(*move) for move in dict.fromkeys(moves))

    return choices[0] if len(choices) == 1 else min(choices, key=seconds)


def names_except(rank: int, whole: Collection[int] = ()) -> list[int | None]:
    """Dimensions named by their own numbers."""
    return [None if dim in whole else dim for dim in range(rank)]
