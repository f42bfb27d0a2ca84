"""Kernels in the making, and the graph between them, which must never get a cycle."""

from collections.abc import Iterable

from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.scalar import Index


class Group:
    """A future kernel.

    An instruction that stays outside any kernel gets one too, with no members.
    """

    def __init__(self, number: int, root: Instruction, grid: Index | None) -> None:
        self.results = [root]
        self.members: list[Instruction] = []
        self.reads: set[Instruction] = set()
        """The members' operands, except pieces of a concatenation that no index reaches."""
        self.grid = grid
        """None when the root writes its own loops; then nothing else can be a result."""
        self.code_size = 0.0
        self.has_tiled_product = False
        self.has_rows = False
        """Whether it has a reduction, or a result smaller than the grid."""
        self.reason = ""
        """Why its first result is not computed in the kernels that use it."""
        self._bit = 1 << number
        self._descendants = 0
        self._producers: set[Group] = set()
        self._merged_into: Group | None = None

    def current(self) -> "Group":
        group = self
        while group._merged_into:
            group = group._merged_into
        return group

    def reaches(self, other: "Group") -> bool:
        return bool(self._descendants & other._bit)

    def feed(self, consumers: Iterable["Group"]) -> None:
        gained = 0
        for consumer in consumers:
            consumer._producers.add(self)
            gained |= consumer._bit | consumer._descendants
        self._gain(gained)

    def _gain(self, descendants: int) -> None:
        pending = [self]
        while pending:
            group = pending.pop().current()
            if descendants & ~group._descendants:
                group._descendants |= descendants
                pending += group._producers

    def absorb(self, other: "Group") -> None:
        """Neither may reach the other."""
        other._merged_into = self
        self.results += other.results
        self.members += other.members
        self.reads |= other.reads
        self.code_size += other.code_size
        self.has_rows |= other.has_rows
        self._bit |= other._bit
        self._descendants |= other._descendants
        self._producers |= other._producers
        for producer in self._producers:
            producer._gain(self._bit | self._descendants)
