"""A module's distinct kernels. Equal fusions are lowered, planned and compiled once.

What the store knows of a fusion is taken from there, and then the fusion is never lowered.
"""

import gc
import itertools
from collections.abc import Mapping

from jax_kiln import protos
from jax_kiln.codegen.cost.programs import Work, is_counted, work_of
from jax_kiln.codegen.families.planning import BEST, Plan, Way, lower_fusion, plan
from jax_kiln.codegen.kernel.ir import Kernel
from jax_kiln.codegen.kernel.sharing import shareable_buffers
from jax_kiln.codegen.loops.counting import shares_a_launch
from jax_kiln.codegen.loops.ir import LoopProgram
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.fingerprint import exact_digest
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.grids import grid_in
from jax_kiln.protos import Message
from jax_kiln.support import interrupts, progress
from jax_kiln.support.errors import Internal, InvalidArgument
from jax_kiln.support.store import Store, key_of


def _shareable_pairs(summary: Message) -> set[tuple[int, int]]:
    return set(zip(summary.shareable[::2], summary.shareable[1::2], strict=True))


class KernelTable:
    def __init__(self, target: Target, verifies: bool = False, store: Store | None = None) -> None:
        self.target, self.verifies, self.store = target, verifies, store or Store()
        self.fusions: list[Instruction] = []
        """For each kernel that is launched, the first fusion that needed it."""
        self.tuned: Mapping[bytes, Way] = {}
        """The schedules that autotuning has chosen, by the fusions' digests."""
        self._digests: dict[Instruction, bytes] = {}
        self._kernels: dict[bytes, Kernel] = {}
        self._numbers: dict[bytes, int] = {}
        self._plans: dict[int, list[Plan]] = {}
        self._summaries: dict[int, Message] = {}
        self._shareable: dict[bytes, set[tuple[int, int]]] = {}
        self._stored: dict[bytes, Message | None] = {}

    def digest(self, fusion: Instruction) -> bytes:
        """Equal for fusions that are lowered alike, in any program."""
        if (digest := self._digests.get(fusion)) is None:
            interrupts.check()
            digest = exact_digest(fusion.called[0], fusion.attrs.get("aliases"))
            self._digests[fusion] = digest
        return digest

    def way(self, fusion: Instruction) -> Way:
        return self.tuned.get(self.digest(fusion), BEST)

    def key(self, fusion: Instruction, is_optimised: bool) -> bytes:
        """Of its kernel in the store."""
        digest = self.digest(fusion)
        return key_of("kernel", self.target.digest, digest, *self.way(fusion), is_optimised)

    def stored(self, fusion: Instruction, is_optimised: bool) -> Message | None:
        """A `StoredKernel`."""
        if (key := self.key(fusion, is_optimised)) not in self._stored:
            found = self.store.find(key)
            self._stored[key] = found and protos.StoredKernel.FromString(found)
        return self._stored[key]

    def stored_summary(self, fusion: Instruction) -> Message | None:
        if self.target.joins_programs:  # A GPU's kernels are stored by their source.
            return None
        found = self.stored(fusion, True) or self.stored(fusion, False)
        return found and found.summary

    def kernel(self, fusion: Instruction) -> Kernel:
        if (digest := self.digest(fusion)) not in self._kernels:
            self._kernels[digest] = lower_fusion(fusion, self.target)
        return self._kernels[digest]

    def is_lowered(self, fusion: Instruction) -> bool:
        return self.digest(fusion) in self._kernels

    def number(self, fusion: Instruction) -> int:
        if (digest := self.digest(fusion)) not in self._numbers:
            self._numbers[digest] = len(self.fusions)
            self.fusions.append(fusion)
        return self._numbers[digest]

    def name(self, number: int) -> str:
        """Made from opcodes alone, so none of the user's text reaches generated code."""
        fusion = self.fusions[number]
        return "grid_fusion" if grid_in(fusion) else fusion.name.replace("-", "_")

    def plans(self, number: int) -> list[Plan]:
        if number not in self._plans:
            fusion = self.fusions[number]
            progress.step(f"kernel {number + 1}")
            self._plans[number] = plan(self.kernel(fusion), self.target, self.way(fusion))
            for schedule, program, _ in self._plans[number] if self.verifies else ():
                from jax_kiln.codegen.loops.verifier import verify

                try:
                    verify(program)
                except InvalidArgument as error:
                    raise Internal(f"{schedule} broke {self.name(number)}: {error}") from error
        return self._plans[number]

    def programs(self, number: int) -> list[LoopProgram]:
        return [each.program for each in self.plans(number)]

    def forget_programs(self, number: int) -> None:
        """Frees them for the next kernel, while they are in cache. Its summary stays."""
        del self._plans[number], self._kernels[self.digest(self.fusions[number])]
        gc.collect(0)  # Values and their builder refer to each other.

    def first_programs(self, fusion: Instruction) -> list[LoopProgram]:
        """Those that the model likes best, for a fusion that may never be launched by itself."""
        return [each.program for each in plan(self.kernel(fusion), self.target)]

    def text(self, number: int) -> str:
        """Its schedules and loop programs."""
        from jax_kiln.codegen.loops.text import to_text

        return "\n".join(
            f"# {each.schedule}\n{to_text(each.program)}" for each in self.plans(number)
        )

    def learn(self, number: int, summary: Message) -> None:
        """Of a kernel that another process has planned."""
        self._summaries[number] = summary
        self._shareable[self.digest(self.fusions[number])] = _shareable_pairs(summary)

    def summary(self, number: int) -> Message:
        """A `KernelSummary`."""
        if number not in self._summaries:
            fusion = self.fusions[number]
            self._summaries[number] = self.stored_summary(fusion) or self._summarise(number)
        return self._summaries[number]

    def _summarise(self, number: int) -> Message:
        fusion, programs = self.fusions[number], self.programs(number)
        is_one_call = self.target.joins_programs or shares_a_launch(programs)
        work = work_of(programs, self.target) if isinstance(self.target, VectorTarget) else Work()
        return protos.KernelSummary(
            buffer_count=len(self.kernel(fusion).buffers),
            polls=any(each.polls for each in programs),
            calls=1 if is_one_call else len(programs),
            is_counted=all(map(is_counted, programs)),
            shareable=itertools.chain(*sorted(self._shareable_in(fusion))),
            **work._asdict(),
        )

    def work(self, fusion: Instruction) -> Work | None:
        """None for a kernel that is never launched, or is a GPU's."""
        number = self._numbers.get(self.digest(fusion))
        if number is None or not isinstance(self.target, VectorTarget):
            return None
        summary = self.summary(number)
        return Work(summary.instructions, summary.cycles, summary.product_cycles, summary.tasks)

    def _shareable_in(self, fusion: Instruction) -> set[tuple[int, int]]:
        if (digest := self.digest(fusion)) not in self._shareable:
            if summary := self.stored_summary(fusion):
                pairs = _shareable_pairs(summary)
            else:
                pairs = shareable_buffers(self.kernel(fusion))
            self._shareable[digest] = pairs
        return self._shareable[digest]

    def may_share(self, fusion: Instruction, operand: int, result: int) -> bool:
        return (operand, len(fusion.operands) + result) in self._shareable_in(fusion)
