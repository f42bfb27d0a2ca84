"""Buffer assignment: a place for every array, with memory reused as soon as an array is dead."""

import bisect
import collections
import dataclasses
from collections.abc import Callable, Container
from typing import NamedTuple

from jax_kiln.codegen.analysis.dataflow import Liveness, MayShare, Output, is_given, made_by
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.ops.collectives import DONES, STARTS
from jax_kiln.support.integers import round_up

ALIGNMENT = 128
_PAGE = 4096


def padded(nbytes: int) -> int:
    """Never whole pages: arrays that far apart would fight over the same cache sets."""
    aligned = round_up(nbytes, ALIGNMENT)
    return aligned + 3 * ALIGNMENT * (aligned > 0 and aligned % _PAGE == 0)


class Arena:
    """Hands out offsets, taking the smallest hole that fits."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        if not size:
            return 0
        holes = enumerate(self._holes)
        fitting = [(end - start, n) for n, (start, end) in holes if end - start >= size]
        if fitting:
            _, n = min(fitting)
            start, end = self._holes[n]
            self._holes[n : n + 1] = [(start + size, end)] if start + size < end else []
            return start
        ends_in_hole = self._holes and self._holes[-1][1] == self.size
        start = self._holes.pop()[0] if ends_in_hole else self.size
        self.size = start + size
        return start

    def free(self, start: int, size: int) -> None:
        if not size:
            return
        end, n = start + size, bisect.bisect(self._holes, (start, start))
        if n < len(self._holes) and self._holes[n][0] == end:
            end = self._holes.pop(n)[1]
        if n > 0 and self._holes[n - 1][1] == start:
            n -= 1
            start = self._holes.pop(n)[0]
        self._holes.insert(n, (start, end))


class Extent(NamedTuple):
    """A number of bytes in each of a program's two arenas."""

    device: int = 0
    host: int = 0

    def plus(self, other: "Extent") -> "Extent":
        return Extent(self.device + other.device, self.host + other.host)


@dataclasses.dataclass
class Frame:
    """One computation's memory. Chains that are not listed are given, or empty."""

    liveness: Liveness
    results: dict[Output, int]
    offsets: dict[Output, int]
    workspaces: dict[Instruction, Extent]
    """Where the frames of a loop's or conditional's callees start, or a reduction's staging."""
    size: Extent


def assign_buffers(
    computation: Computation,
    workspace_size: Callable[[Instruction], Extent],
    on_host: Container[Output],
    may_share: MayShare,
    is_condition: bool,
) -> Frame:
    liveness, arenas = Liveness(computation, may_share), (Arena(), Arena())
    returned = [] if is_condition else computation.results
    results = {liveness.chain(x): n for n, x in enumerate(returned)}
    offsets: dict[Output, int] = {}
    workspaces = {}
    dying: dict[int, list[Output]] = collections.defaultdict(list)
    for each, place in liveness.places.items():
        for array in () if is_given(each) else made_by(each):
            size, is_on_host = padded(array.shape.nbytes), array in on_host
            if liveness.chains[array] != array or array in results or not size:
                continue
            alike = (
                old
                for old in dying[place]
                if old.shape.nbytes == array.shape.nbytes and (old in on_host) == is_on_host
            )
            if donor := next((old for old in alike if liveness.may_follow(old, array)), None):
                dying[place].remove(donor)
            offsets[array] = offsets[donor] if donor else arenas[is_on_host].allocate(size)
            dying[liveness.last_use[array]].append(array)
        if any(sizes := workspace_size(each)):
            workspaces[each] = Extent(*map(Arena.allocate, arenas, sizes))
        finished = each.operands[0] if each.opcode in DONES else each
        if finished in workspaces and each.opcode not in STARTS:
            taken = zip(arenas, workspaces[finished], workspace_size(finished), strict=True)
            for arena, start, size in taken:
                arena.free(start, size)
        for array in dying.pop(place, ()):
            arenas[array in on_host].free(offsets[array], padded(array.shape.nbytes))
    return Frame(liveness, results, offsets, workspaces, Extent(*(x.size for x in arenas)))
