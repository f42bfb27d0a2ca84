"""Buffer assignment: a place for every array, with memory reused as soon as an array is dead."""

import bisect
import collections
import dataclasses

from jax_kiln.codegen.dataflow import Array, Lifetimes, MayShare, made_by
from jax_kiln.hlo.ir import Computation, Instruction

ALIGNMENT = 128
_PAGE = 4096


def padded(nbytes: int) -> int:
    """Never whole pages: arrays that far apart would fight over the same cache sets."""
    aligned = -(-nbytes // ALIGNMENT) * ALIGNMENT
    return aligned + 3 * ALIGNMENT * (aligned > 0 and aligned % _PAGE == 0)


class Arena:
    """Hands out offsets, taking the smallest hole that fits."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        fitting = [
            (end - start, n) for n, (start, end) in enumerate(self._holes) if end - start >= size
        ]
        if fitting:
            _, n = min(fitting)
            start, end = self._holes[n]
            self._holes[n : n + 1] = [(start + size, end)] if start + size < end else []
            return start
        start = (
            self._holes.pop()[0] if self._holes and self._holes[-1][1] == self.size else self.size
        )
        self.size = start + size
        return start

    def free(self, start: int, size: int) -> None:
        end, n = start + size, bisect.bisect(self._holes, (start, start))
        if n < len(self._holes) and self._holes[n][0] == end:
            end = self._holes.pop(n)[1]
        if n > 0 and self._holes[n - 1][1] == start:
            n -= 1
            start = self._holes.pop(n)[0]
        if start < end:
            self._holes.insert(n, (start, end))


@dataclasses.dataclass
class Frame:
    """One computation's memory. Chains that are not listed are parameters, constants or empty."""

    lifetimes: Lifetimes
    results: dict[Array, int]
    offsets: dict[Array, int]
    callee_offsets: dict[Instruction, int]
    """Where the frames of a loop's or conditional's callees start."""
    size: int


def assign_buffers(
    computation: Computation,
    frames: dict[Computation, Frame],
    may_share: MayShare,
    is_condition: bool,
) -> Frame:
    """`frames` must hold the callees already."""
    lifetimes, arena = Lifetimes(computation, may_share), Arena()
    results = (
        {} if is_condition else {lifetimes.chain(x): n for n, x in enumerate(computation.results)}
    )
    offsets: dict[Array, int] = {}
    callee_offsets = {}
    dying: dict[int, list[Array]] = collections.defaultdict(list)
    for each, place in lifetimes.places.items():
        for array in made_by(each) if each.opcode not in ("parameter", "constant") else ():
            size = padded(array.shape.nbytes)
            if lifetimes.chains[array] != array or array in results or not size:
                continue
            same_size = (old for old in dying[place] if old.shape.nbytes == array.shape.nbytes)
            if donor := next((old for old in same_size if lifetimes.may_follow(old, array)), None):
                dying[place].remove(donor)
            offsets[array] = offsets[donor] if donor else arena.allocate(size)
            dying[lifetimes.last_use[array]].append(array)
        if each.opcode in ("while", "conditional"):
            size = max(frames[callee].size for callee in each.called)
            callee_offsets[each] = arena.allocate(size) if size else 0
            arena.free(callee_offsets[each], size)
        for array in dying.pop(place, ()):
            arena.free(offsets[array], padded(array.shape.nbytes))
    return Frame(lifetimes, results, offsets, callee_offsets, arena.size)
