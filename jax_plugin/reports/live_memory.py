"""Which arrays are alive at each step of a program's main computation."""

import collections
import functools
import itertools
from operator import or_

from jax_kiln.codegen.analysis.dataflow import Output
from jax_kiln.codegen.compiler import Compilation
from jax_kiln.hlo.ir import Instruction


class LiveMemory:
    def __init__(self, compiled: Compilation) -> None:
        module, frames = compiled.module, compiled.program.frames
        instructions, lifetimes = module.entry.instructions, frames[module.entry].liveness
        donated = {module.entry.parameters[number] for number in module.aliases.values()}
        self._module, self._lifetimes, self._places = module, lifetimes, lifetimes.places
        self._spans: dict[Output, range] = {}
        changes = [0] * (len(instructions) + 2)
        for chain, last in lifetimes.last_use.items():
            first = self._places[chain.instruction]
            if chain.instruction.opcode in ("parameter", "constant"):
                first, last = 0, last if chain.instruction in donated else len(instructions)
            self._spans[chain] = range(first, last + 1)
            changes[first] += chain.shape.nbytes
            changes[last + 1] -= chain.shape.nbytes

        steps = {x for x, _ in module.steps.values()}
        self.bytes_at: dict[Instruction, int] = {}
        """Control flow counts with the memory of its largest body."""
        for x, total in zip(instructions, itertools.accumulate(changes), strict=False):
            if x in steps or x.opcode in ("while", "conditional"):
                bodies = (frames[each].size.device for each in x.called if each in frames)
                self.bytes_at[x] = total + max(bodies, default=0)

    def worth_donating(self) -> set[Instruction]:
        """Parameters whose memory a result of the same shape, made from them, could take over."""
        module, lifetimes = self._module, self._lifetimes
        parameters = module.entry.parameters
        sources = {x: 1 << n for n, x in enumerate(parameters)}  # As sets of bits.
        for x in module.entry.instructions:
            sources[x] = functools.reduce(or_, map(sources.get, x.operands), sources.get(x, 0))
        free = collections.defaultdict(list)
        for n in sorted(set(range(len(parameters))) - set(module.aliases.values())):
            free[parameters[n].shape].append(n)
        found = set()
        for number, result in enumerate(module.entry.results):
            new, numbers = lifetimes.chain(result), free[result.shape]
            for n in () if number in module.aliases else numbers:
                if sources[result] >> n & 1 and lifetimes.may_follow(Output(parameters[n]), new):
                    found.add(parameters[n])
                    numbers.remove(n)
                    break
        return found

    def arrays_at_peak(self) -> list[Output]:
        """The largest first."""
        steps = self.bytes_at
        peak = self._places[max(steps, key=steps.__getitem__)] if steps else 0
        arrays = (array for array, span in self._spans.items() if peak in span)
        return sorted(arrays, key=lambda array: -array.shape.nbytes)
