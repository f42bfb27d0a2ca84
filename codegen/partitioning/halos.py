"""Reading across the edges of shards."""

from typing import NamedTuple

from jax_kiln.codegen.cost.model import transfer_seconds
from jax_kiln.codegen.partitioning.shards import ShardBuilder
from jax_kiln.hlo.builder import Input
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.sharding import WHOLE, Sharding, Split, joined
from jax_kiln.support.integers import ceil_div


class Reach(NamedTuple):
    """Along one dimension, part p of a result reads `size` elements from `start + p * step`."""

    split: Split
    start: int
    step: int
    size: int

    def range_of(self, part: int, limit: int) -> tuple[int, int]:
        first = self.start + part * self.step
        return max(first, 0), min(first + self.size, limit)


def _needed_from_neighbours(reach: Reach, length: int, limit: int) -> dict[int, tuple[int, int]]:
    """For each distance between parts, the range of the farther one's shard that anyone reads."""
    needed = {0: (0, length)}
    for part in range(reach.split.ways):
        first, end = reach.range_of(part, limit)
        for other in range(first // length, ceil_div(end, length)) if first < end else ():
            low, high = needed.get(other - part, (length, 0))
            base = other * length
            low, high = min(low, max(first - base, 0)), max(high, min(end - base, length))
            needed[other - part] = low, high
    return needed


def _with_halos(
    b: ShardBuilder, x: Instruction, sharding: Sharding, dim: int, reach: Reach, limit: int
) -> tuple[Instruction, int, int]:
    """An array that holds what each part reads. Part p's begins at `start + p * step`, the two
    numbers that are returned."""
    split, length = sharding.dims[dim], x.dims[dim]
    if split == WHOLE:
        return x, 0, 0
    needed = _needed_from_neighbours(reach, length, limit)
    groups = split.groups(joined([b.manual, *sharding.with_dim(dim, WHOLE).splits]))
    exchanging = sum(
        transfer_seconds(b.target, "collective-permute", x.shape.nbytes * (high - low) // length, 2)
        for distance, (low, high) in needed.items()
        if distance
    )
    gathering = transfer_seconds(b.target, "all-gather", x.shape.nbytes, split.ways)
    if len(needed) > 3 and exchanging > gathering:
        return b.make("all-gather", [x], groups=groups, dimension=dim), 0, 0
    pieces, start = [], min(needed) * length + needed[min(needed)][0]
    end = start
    for distance, (low, high) in sorted(needed.items()):
        piece = x
        if distance:
            parts = range(max(0, -distance), min(split.ways, split.ways - distance))
            pairs = tuple((group[n + distance], group[n]) for group in groups for n in parts)
            piece = b.make("collective-permute", [b.slice(x, dim, low, high)], pairs=pairs)
        pieces.append(b.pad(piece, dim, distance * length + low - end, 0))
        end = distance * length + high
    return b.concatenate(pieces, dim), start, length


def read_reach(
    b: ShardBuilder,
    x: Instruction,
    sharding: Sharding,
    dim: int,
    reach: Reach,
    limit: int,
    fill: Input | None = None,
) -> Instruction:
    """What this device's part reads, with `fill` (or else anything) outside 0 to `limit`.

    Along `dim`, the shard `x` is split as `reach` is, or not at all.
    """
    x, start, step = _with_halos(b, x, sharding, dim, reach, limit)
    first, drift = reach.start - start, reach.step - step
    low, high = sorted((first, first + drift * (reach.split.ways - 1)))
    x = b.pad(x, dim, -low, high + reach.size - x.dims[dim])
    if low < high:
        x = b.dynamic_slice(x, dim, b.offset(reach.split, drift, first - low), reach.size)
    last = reach.start + reach.step * (reach.split.ways - 1) + reach.size
    if fill is None or (reach.start >= 0 and last <= limit):
        return x
    positions = b.positions(x.dims, dim, b.offset(reach.split, reach.step, reach.start))
    return b.where(b.is_within(positions, limit), x, fill)
