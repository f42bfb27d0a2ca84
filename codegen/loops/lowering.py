"""Turns a fusion that holds a whole `while` into a loop program whose nests have no tiling yet.

The loop's own kernels, copies and updates in place were settled while it was still the host's, so
each of its steps becomes a statement, and each chain of arrays a local buffer.
"""

import dataclasses
from collections.abc import Sequence

from jax_kiln.codegen.analysis.dataflow import (
    Liveness,
    Output,
    array_of,
    copy,
    inputs_of,
    made_by,
    overwritten_inputs,
)
from jax_kiln.codegen.kernel.ir import Kernel, Nest
from jax_kiln.codegen.kernel.lowering import Lowering, buffer_for
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import Compute, For, If, LoopProgram, Statement, While
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.ir import Computation, Instruction, post_order
from jax_kiln.hlo.ops.grids import grid_in
from jax_kiln.hlo.scalar import Value
from jax_kiln.hlo.shape import Shape


@dataclasses.dataclass(eq=False, kw_only=True)
class LoopKernel(Kernel):
    program: LoopProgram


def loop_in(fusion: Instruction) -> Instruction | None:
    return next((x for x in fusion.called[0].instructions if x.opcode == "while"), None)


def steps_in(loop: Instruction) -> list[Instruction]:
    """The instructions of its condition and body, and of the control flow in those."""

    def callees(computation: Computation) -> list[Computation]:
        return [each for x in computation.instructions if x.opcode != "fusion" for each in x.called]

    return [x for each in post_order(loop.called, callees) for x in each.instructions]


def constants_in(fusion: Instruction) -> list[Instruction]:
    """Those of a fused loop or grid. Its kernel has a buffer for each, after its results."""
    whole = grid_in(fusion) or loop_in(fusion)
    return [x for x in steps_in(whole) if x.opcode == "constant"] if whole else []


class StepWriter:
    """Writes statements for the steps of computations that have been through the passes."""

    def __init__(self, fusion: Instruction, target: Target) -> None:
        constants = constants_in(fusion)
        shapes = [*(x.shape for x in fusion.operands), *fusion.shape.leaves()]
        self.constants = {x: len(shapes) + n for n, x in enumerate(constants)}
        self.p = ProgramBuilder(
            [buffer_for(each) for each in (*shapes, *(x.shape for x in constants))]
        )
        self.b = Lowering(target)
        self.known: dict[Output, Value] = {}
        """Scalars that need no load, such as a loop's counters."""

    def local(self, shape: Shape) -> int:
        return self.p.local(*buffer_for(shape))

    def nests_of(self, fusion: Instruction, buffers: Sequence[int]) -> list[Nest]:
        arrays = enumerate(map(array_of, fusion.operands))
        known = {n: self.known[array] for n, array in arrays if array in self.known}
        return self.b.nests_of(fusion, buffers, known) if fusion.shape.nbytes else []

    def compute(self, fusion: Instruction, buffers: Sequence[int]) -> None:
        for nest in self.nests_of(fusion, buffers):
            self.p.add(Compute(nest))

    def copy(self, shape: Shape, source: int, target: int) -> None:
        b = Builder()
        self.compute(copy(b, b.parameter(shape), shape), [source, target])

    def block(
        self, callee: Computation, arguments: Sequence[int], results: Sequence[int]
    ) -> tuple[list[Statement], list[int]]:
        """The statements, and where the results are afterwards."""
        chains = Liveness(callee, lambda *_: False).chains
        places = {chains[array_of(x)]: n for x, n in zip(callee.results, results, strict=False)}
        places |= zip(
            (x for each in callee.parameters for x in made_by(each)), arguments, strict=True
        )

        def place(array: Output) -> int:
            chain = chains[array]
            if chain not in places:
                places[chain] = self.constants.get(chain.instruction) or self.local(chain.shape)
            return places[chain]

        with self.p.inside([]) as statements:
            for x in callee.instructions:
                if x.opcode in ("fusion", "while", "conditional"):
                    inputs = [place(array_of(each)) for each in inputs_of(x)]
                    self.step(x, inputs, list(map(place, made_by(x))))
        return statements, [place(array_of(x)) for x in callee.results]

    def step(self, x: Instruction, inputs: list[int], outputs: list[int]) -> None:
        b = self.b
        if x.opcode == "fusion":
            self.compute(x, inputs + outputs)
        elif x.opcode == "conditional":
            selector = self.known.get(array_of(x.operands[0])) or b.load(inputs[0], S32, b.index(0))
            *branches, otherwise = (self.block(each, inputs[1:], outputs)[0] for each in x.called)
            for number, branch in reversed(list(enumerate(branches))):
                otherwise = [If(selector.eq(number), branch, otherwise)]
            self.p.extend(otherwise)
        elif x.attrs.get("trips", 0) > 1:
            axis, body = b.new_axis(x["trips"]), x.called[1]
            for leaf, start, step in x.attrs.get("counters", ()):
                self.known[Output(body.parameters[0], leaf)] = (axis * step + start).to(S32)
            self.p.add(For(axis, self.block(body, inputs, inputs)[0]))
        else:
            test, (predicate,) = self.block(x.called[0], inputs, [])
            steps, _ = self.block(x.called[1], inputs, inputs)
            self.p.add(While(test, b.load(predicate, PRED, b.index(0)), steps))


def lower_loop(fusion: Instruction, loop: Instruction, target: Target) -> LoopKernel:
    """State that is not updated in place is copied in at the start, and out at the end."""
    w = StepWriter(fusion, target)
    count = len(fusion.operands)
    in_place = overwritten_inputs(fusion)
    state, carried = list(range(count)), []
    for result, array in enumerate(made_by(loop)):
        state[array.leaf] = count + result if result in in_place else w.local(array.shape)
        if result not in in_place:
            w.copy(array.shape, array.leaf, state[array.leaf])
            carried.append((array.shape, state[array.leaf], count + result))
    w.step(loop, state, [])
    for each in carried:
        w.copy(*each)
    return LoopKernel(w.p.program.buffers, count, [], program=w.p.program)
