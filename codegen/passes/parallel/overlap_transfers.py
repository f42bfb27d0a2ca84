"""Hides the latency of transfers, by splitting each into a start and a done with work in between.

It follows the schedule on a clock that the cost model drives. A transfer starts as soon as it can,
and while one keeps the next instruction waiting, later ones go first. Both hold memory for longer,
so they stop at a limit.
"""

import collections
import heapq

from jax_kiln.codegen.analysis.dataflow import (
    Output,
    array_of,
    inputs_of,
    is_given,
    is_plumbing,
    made_by,
    result_homes,
)
from jax_kiln.codegen.cost.timer import Seconds
from jax_kiln.codegen.passes.memory.schedule import preferred_predecessors
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops.collectives import TRANSFERS

_SHARE_OF_PEAK = 0.25
_LEAST_LIMIT = 1 << 20


def _new_bytes(x: Instruction) -> int:
    return 0 if is_given(x) else sum(array.shape.nbytes for array in made_by(x))


def _peak_bytes(computation: Computation) -> int:
    seen = set(map(array_of, computation.results))
    live = peak = sum(array.shape.nbytes for array in seen)
    for each in reversed(computation.instructions):
        first_seen = {array_of(x) for x in inputs_of(each)} - seen
        seen |= first_seen
        live += sum(array.shape.nbytes for array in first_seen)
        peak, live = max(peak, live), live - _new_bytes(each)
    return peak


class _Scheduler:
    def __init__(
        self, computation: Computation, homes: dict[int, Output], seconds: Seconds, limit: int
    ) -> None:
        self.listed, self.seconds, self.limit = computation.instructions, seconds, limit
        self.places = places = {each: place for place, each in enumerate(self.listed)}
        preferred = preferred_predecessors(computation, homes)
        self.awaited: dict[Instruction, set[Instruction]] = {}
        for each, place in places.items():
            wanted = *each.operands, *each.after, *preferred.get(each, ())
            self.awaited[each] = {x for x in wanted if places[x] < place}
        self.followers = collections.defaultdict(list)
        for each, earlier in self.awaited.items():
            for x in earlier:
                self.followers[x].append(each)
        self.ready: dict[bool, list[int]] = {False: [], True: []}
        """Heaps of places, for work and for transfers."""
        for each in self.listed:
            self._offer(each)
        self.order: list[Instruction] = []
        self.begun: set[Instruction] = set()
        self.ends: dict[Instruction, float] = {}
        """When each transfer that is under way will be complete."""
        self.clock = self.link_is_free = 0.0
        self.extra_bytes = 0

    def _offer(self, x: Instruction) -> None:
        if not self.awaited[x]:
            heapq.heappush(self.ready[x.opcode in TRANSFERS], self.places[x])

    def _complete(self, x: Instruction) -> None:
        for each in self.followers[x]:
            self.awaited[each].discard(x)
            self._offer(each)

    def _begin(self, x: Instruction) -> None:
        self.order.append(x)
        self.begun.add(x)
        if x.opcode in TRANSFERS:
            self.ends[x] = self.link_is_free = max(self.clock, self.link_is_free) + self.seconds(x)
            self.extra_bytes += x.operands[0].shape.nbytes
        else:
            self.clock += self.seconds(x)
            self._complete(x)

    def _wait(self, x: Instruction) -> None:
        self.order.append(x)
        self.clock = max(self.clock, self.ends.pop(x))
        self.extra_bytes -= x.operands[0].shape.nbytes
        self._complete(x)

    def _begin_early(self, is_transfer: bool) -> bool:
        heap = self.ready[is_transfer]
        while heap and self.listed[heap[0]] in self.begun:
            heapq.heappop(heap)
        if not heap or self.extra_bytes + _new_bytes(self.listed[heap[0]]) > self.limit:
            return False
        x = self.listed[heapq.heappop(heap)]
        self.extra_bytes += _new_bytes(x)
        self._begin(x)
        return True

    def run(self) -> list[Instruction]:
        """The new order, in which each transfer comes twice."""
        for x in self.listed:
            while x not in self.begun and self.awaited[x]:
                needed = min(self.awaited[x], key=self.places.__getitem__)
                is_early = self.ends[needed] > self.clock
                if not (is_early and (self._begin_early(True) or self._begin_early(False))):
                    self._wait(needed)
            if x in self.begun:
                self.extra_bytes -= _new_bytes(x)
            else:
                self._begin(x)
            while self.ends and self.extra_bytes > self.limit:
                self._wait(next(iter(self.ends)))
            while self._begin_early(True):
                pass
        for x in list(self.ends):
            self._wait(x)
        return self.order


def _split(computation: Computation, order: list[Instruction]) -> bool:
    """A transfer with nothing to overlap stays in one piece."""
    computation.instructions, starts, work = [], dict[Instruction, tuple[int, int]](), 0
    is_changed = False
    for x in order:
        if x in starts:
            place, work_then = starts[x]
            if work == work_then:
                continue
            start = x.clone(x.operands)
            start.opcode, start.after = f"{x.opcode}-start", x.after
            computation.instructions[place], is_changed = start, True
            x.opcode, x.operands, x.attrs, x.called = f"{x.opcode}-done", [start], {}, ()
        work += not (is_given(x) or is_plumbing(x))
        if x.opcode in TRANSFERS:
            starts[x] = len(computation.instructions), work
        computation.instructions.append(x)
    return is_changed


def overlap_transfers(module: Module, seconds: Seconds, extra_bytes: int | None = None) -> bool:
    """By default each computation may take a quarter more memory than it would have."""
    is_changed = False
    for computation, homes in result_homes(module).items():
        if extra_bytes != 0 and any(x.opcode in TRANSFERS for x in computation.instructions):
            limit = extra_bytes or max(int(_peak_bytes(computation) * _SHARE_OF_PEAK), _LEAST_LIMIT)
            order = _Scheduler(computation, homes, seconds, limit).run()
            is_changed |= _split(computation, order)
    return is_changed
