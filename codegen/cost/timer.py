"""Predicts how long the instructions of a fused program take, with all threads at work."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from jax_kiln.codegen.analysis.dataflow import joined_in
from jax_kiln.codegen.cost import custom
from jax_kiln.codegen.cost.counts import count_fusion
from jax_kiln.codegen.cost.model import memory_seconds, transfer_seconds, work_seconds
from jax_kiln.codegen.cost.programs import Work
from jax_kiln.codegen.cost.repeats import repeats_in
from jax_kiln.codegen.loops.lowering import loop_in
from jax_kiln.codegen.measurements import UNMEASURED
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.fingerprint import describe
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops.collectives import DONES, group_size, groups_of, transfer_kind

Seconds = Callable[[Instruction], float]

_STEP_IN_KERNEL = 0.02  # A guess at its time, beside that of a launch of its own.


class Limits(NamedTuple):
    """A kernel takes its overhead, and the other two, which mostly overlap."""

    overhead: float
    compute: float
    memory: float

    @property
    def seconds(self) -> float:
        return self.overhead + math.hypot(self.compute, self.memory)


def timing_key(x: Instruction) -> str:
    """Equal for instructions that do the same work, so that a measured time can be reused."""
    x = x.operands[0] if x.opcode in DONES else x
    attrs = {} if x.opcode == "fusion" else x.attrs
    described = transfer_kind(x) or x.opcode, [each.shape for each in x.operands], attrs
    text = repr((described, list(map(describe, x.called))))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Timer:
    """A loop of unknown length counts once."""

    def __init__(
        self,
        target: Target,
        profile: Mapping[str, float] | None = None,
        work_of: Callable[[Instruction], Work | None] | None = None,
        footprint: int = 0,
        takes_longest_branch: bool = True,
        identify: Callable[[Instruction], Hashable] = lambda fusion: fusion,
    ) -> None:
        """`profile` has measured times by `timing_key`, and `footprint` is the program's bytes.

        With `work_of`, a CPU's kernels are priced as they were built, and at the core's own rates.
        Fusions that `identify` gives the same answer for are priced once.
        """
        target = target.at_own_rates if work_of and isinstance(target, VectorTarget) else target
        self.target, self.profile, self.work_of = target, profile, work_of
        self.footprint, self._branch = footprint, max if takes_longest_branch else min
        self._totals: dict[Computation, float] = {}
        self._identify, self._seconds = identify, dict[Hashable, float]()

    def total(self, computation: Computation) -> float:
        if computation not in self._totals:
            self._totals[computation] = sum(map(self, computation.instructions))
        return self._totals[computation]

    def limits(self, fusion: Instruction) -> Limits:
        target = self.target
        if parts := joined_in(fusion):
            _, computing, streaming = map(sum, zip(*map(self.limits, parts), strict=True))
            return Limits(target.launch_seconds, computing, streaming)
        if self.work_of and (work := self.work_of(fusion)):
            return self._as_built(fusion, work)
        if loop_in(fusion):
            return Limits(target.launch_seconds, _STEP_IN_KERNEL * self.total(fusion.called[0]), 0)
        repeats = repeats_in(fusion.called[0])
        compute = self._arithmetic(repeats) * fusion.attrs.get("executed", 1)
        if target.measured.gemms and any(map(target.is_tiled, repeats)):
            return Limits(0, compute / target.threads, 0)  # The table's times include the rest.
        threads = target.threads if compute > 4 * target.fork_seconds else 1
        return self._on_threads(fusion, compute / threads, threads)

    def _arithmetic(self, repeats: Mapping[Instruction, int]) -> float:
        return sum(times * work_seconds(self.target, x) for x, times in repeats.items())

    def _as_built(self, fusion: Instruction, work: Work) -> Limits:
        target = self.target
        assert isinstance(target, VectorTarget)
        repeats = repeats_in(fusion.called[0]) if target.measured.gemms else {}
        if products := {x: times for x, times in repeats.items() if target.is_tiled(x)}:
            rest = target.seconds_of(work.cycles - work.product_cycles)
            return Limits(0, (self._arithmetic(products) + rest) / target.threads, 0)
        threads = min(target.threads, work.tasks)
        share = math.ceil(work.tasks / threads) / work.tasks
        return self._on_threads(fusion, share * target.seconds_of(work.cycles), threads)

    def _on_threads(self, fusion: Instruction, compute: float, threads: int) -> Limits:
        overhead = self.target.launch_seconds + self.target.team_seconds(threads)
        return Limits(overhead, compute, self._streaming(fusion, threads))

    def _streaming(self, fusion: Instruction, threads: float) -> float:
        """What it reads was last used at some point between its own start and the program's."""
        nbytes = count_fusion(fusion).bytes_accessed
        own = min(nbytes, sum(x.shape.nbytes for x in (fusion, *fusion.operands)))
        footprint = math.sqrt(own * max(own, self.footprint))
        return memory_seconds(self.target, nbytes / threads, footprint / threads)

    def _hosts(self, x: Instruction) -> int:
        hosts = ({n // self.target.devices_per_host for n in group} for group in groups_of(x))
        return max(map(len, hosts), default=1)

    def __call__(self, x: Instruction) -> float:
        target, kind = self.target, transfer_kind(x)
        is_step = kind or x.opcode in ("fusion", "custom-call")
        if is_step and self.profile and (key := timing_key(x)) in self.profile:
            return self.profile[key]
        if x.opcode == "fusion":
            if (identity := self._identify(x)) not in self._seconds:
                self._seconds[identity] = self.limits(x).seconds if x.shape.nbytes else 0.0
            return self._seconds[identity]
        if x.opcode == "conditional":
            return self._branch(map(self.total, x.called))
        if "tasks" in x.attrs:  # Measured tables are of all threads together.
            alone = dataclasses.replace(target, threads=1, measured=UNMEASURED)
            team = min(x["tasks"], target.threads)
            turns: int = math.ceil(x["trips"] / team)
            trip = Timer(alone, None, self.work_of).total(x.called[1])
            return turns * trip + target.team_seconds(team)
        if x.opcode == "while":
            trips: int = x.attrs.get("trips", 1)
            condition, body = map(self.total, x.called)
            return trips * (body if "trips" in x.attrs else body + condition)
        if x.opcode == "custom-call":
            flops, nbytes, seconds = custom.cost_of(x)
            estimate = max(flops / target.matrix_flops_per_second, memory_seconds(target, nbytes))
            return estimate if seconds is None else seconds
        if kind:
            nbytes = x.operands[0].shape.nbytes
            return transfer_seconds(target, kind, nbytes, group_size(x), self._hosts(x))
        return 0.0


def is_bounded(module: Module) -> bool:
    """Whether it has no loop of unknown length, and no custom call that might wait."""
    return not any(
        x.opcode == "custom-call" or (x.opcode == "while" and "trips" not in x.attrs)
        for x in module.instructions()
    )
