"""How arrays are spread over devices.

There are no meshes here. A mesh axis, a part of one, or several together all come down to a
`Split`, so shardings from different meshes compare and combine without special cases.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_kiln.hlo.shape import Dims, Shape
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.integers import ceil_div

MOST_DEVICES = 1 << 16

Groups = tuple[tuple[int, ...], ...]
"""Sets of devices that communicate, each in the order of its members."""


def check_device_count(count: int) -> None:
    if not 1 <= count <= MOST_DEVICES:
        raise InvalidArgument(f"A program is for 1 to {MOST_DEVICES} devices, not {count}.")


class Split(NamedTuple):
    """Cuts something into `ways` parts, and says which part each device has."""

    ways: int = 1
    parts: tuple[int, ...] = ()

    @staticmethod
    def of(ways: int, parts: Iterable[int]) -> "Split":
        return Split(ways, tuple(parts)) if ways > 1 else WHOLE

    def part(self, device: int) -> int:
        return self.parts[device] if self.parts else 0

    def size_of_part(self, size: int) -> int:
        """The last parts are padded when `size` does not divide evenly."""
        return ceil_div(size, self.ways)

    def then(self, minor: "Split") -> "Split":
        """Cuts each part again."""
        if self == WHOLE or minor == WHOLE:
            return max(self, minor)
        pairs = zip(self.parts, minor.parts, strict=True)
        return Split(self.ways * minor.ways, tuple(a * minor.ways + b for a, b in pairs))

    def major(self, ways: int) -> "Split":
        return Split.of(ways, (part // (self.ways // ways) for part in self.parts))

    def minor(self, ways: int) -> "Split":
        return Split.of(ways, (part % ways for part in self.parts))

    def backwards(self) -> "Split":
        return Split.of(self.ways, (self.ways - 1 - part for part in self.parts))

    def unordered(self) -> "Split":
        """The same sets of devices, numbered as they first appear."""
        numbers = {part: n for n, part in enumerate(dict.fromkeys(self.parts))}
        return Split.of(len(numbers), (numbers[part] for part in self.parts))

    def determines(self, other: "Split") -> bool:
        """Whether devices with the same part of this have the same part of `other`."""
        return self.then(other).unordered().ways == self.ways

    def replicas(self, device_count: int) -> "Split":
        """Tells apart the devices that have the same part."""
        seen, numbers = collections.Counter[int](), []
        for device in range(device_count):
            numbers.append(seen[self.part(device)])
            seen[self.part(device)] += 1
        return Split.of(max(seen.values()), numbers)

    def groups(self, fixed: "Split") -> Groups:
        """Sets of devices that agree on `fixed`, and have each part of this once, in order."""
        keys = fixed.then(fixed.then(self).replicas(len(self.parts)))
        groups = collections.defaultdict(list)
        for device in sorted(range(len(self.parts)), key=self.part):
            groups[keys.part(device)].append(device)
        return tuple(sorted(map(tuple, groups.values())))


WHOLE = Split()


def joined(splits: Iterable[Split]) -> Split:
    return functools.reduce(Split.then, splits, WHOLE)


def are_independent(splits: Iterable[Split]) -> bool:
    """Whether every combination of parts is on equally many devices."""
    together = joined(splits)
    counts = collections.Counter(together.parts or (0,))
    return len(counts) == together.ways and len(set(counts.values())) == 1


class Sharding(NamedTuple):
    dims: tuple[Split, ...] = ()
    unreduced: Split = WHOLE
    """Each part holds one term, and the array is the terms' `reduction`."""
    reduction: str = "add"

    @staticmethod
    def replicated(rank: int) -> "Sharding":
        return Sharding((WHOLE,) * rank)

    @property
    def splits(self) -> tuple[Split, ...]:
        return (*self.dims, self.unreduced)

    @property
    def is_replicated(self) -> bool:
        return all(split == WHOLE for split in self.splits)

    def with_dim(self, dim: int, split: Split) -> "Sharding":
        return self._replace(dims=(*self.dims[:dim], split, *self.dims[dim + 1 :]))

    def with_terms(self, unreduced: Split, reduction: str = "add") -> "Sharding":
        return Sharding(self.dims, unreduced.unordered(), reduction if unreduced.parts else "add")

    def reduced(self) -> "Sharding":
        return Sharding(self.dims)

    def local_dims(self, dims: Sequence[int]) -> Dims:
        return tuple(split.size_of_part(n) for split, n in zip(self.dims, dims, strict=True))

    def local_shape(self, shape: Shape) -> Shape:
        return shape._replace(dims=self.local_dims(shape.dims))

    def box(self, dims: Sequence[int], device: int) -> tuple[slice, ...]:
        """Where a device's shard lies in the whole array."""
        sizes = zip(self.dims, self.local_dims(dims), strict=True)
        return tuple(slice(s.part(device) * n, (s.part(device) + 1) * n) for s, n in sizes)
