"""The host program: what runs when, on which memory. Both back ends share it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln.codegen.buffers import ALIGNMENT, Frame, assign_buffers
from jax_kiln.codegen.dataflow import Array, array_of, inputs_of, made_by
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.literal import Literal
from jax_kiln.protos import Binding


class Place(NamedTuple):
    space: int
    number: int = 0
    offset: int = 0


class Launch(NamedTuple):
    """Runs a kernel. Its operands and results are consecutive bindings, from `first`."""

    kernel: int
    first: int


class Call(NamedTuple):
    custom_call: int
    first: int


class Loop(NamedTuple):
    body: "list[Step]"
    trips: int | None
    condition: "list[Step]"
    """Empty when `trips` is known."""
    predicate: int


class Switch(NamedTuple):
    selector: int
    branches: "list[list[Step]]"


Step = Launch | Call | Loop | Switch


@dataclasses.dataclass
class HostProgram:
    steps: list[Step] = dataclasses.field(default_factory=list)
    bindings: list[Place] = dataclasses.field(default_factory=list)
    custom_calls: list[Instruction] = dataclasses.field(default_factory=list)
    constants: bytearray = dataclasses.field(default_factory=bytearray)
    arena_bytes: int = 0


class _Writer:
    def __init__(self, module: Module, kernels: KernelTable) -> None:
        self.program = HostProgram()
        self.kernels = kernels
        self.frames: dict[Computation, Frame] = {}
        self._constants: dict[Literal, Place] = {}
        computations = module.host_computations()
        conditions = {
            x.called[0] for each in computations for x in each.instructions if x.opcode == "while"
        }
        for each in computations:
            self.frames[each] = assign_buffers(
                each, self.frames, kernels.may_share, each in conditions
            )

    def _bind(self, places: Sequence[Place]) -> int:
        self.program.bindings += places
        return len(self.program.bindings) - len(places)

    def _constant(self, literal: Literal) -> Place:
        if literal not in self._constants:
            pool = self.program.constants
            pool += bytes(-len(pool) % ALIGNMENT)
            self._constants[literal] = Place(Binding.CONSTANTS, 0, len(pool))
            pool += literal.bytes.data
        return self._constants[literal]

    def write(
        self,
        computation: Computation,
        arguments: Sequence[Place],
        results: Sequence[Place],
        base: int,
    ) -> tuple[list[Step], list[Place]]:
        """The steps, and where the results are afterwards."""
        frame, steps = self.frames[computation], list[Step]()

        def place(array: Array) -> Place:
            chain = frame.lifetimes.chains[array]
            maker = chain.instruction
            if maker.opcode == "parameter":
                return arguments[int(maker["number"]) + chain.leaf]
            if maker.opcode == "constant":
                return self._constant(maker["literal"])
            if chain in frame.results:
                return results[frame.results[chain]]
            return Place(Binding.ARENA, 0, base + frame.offsets.get(chain, 0))

        for each in computation.instructions:
            if each.opcode in ("fusion", "custom-call", "while", "conditional"):
                inputs = [place(array_of(x)) for x in inputs_of(each)]
                outputs = [place(array) for array in made_by(each)]
                steps += self._steps(
                    each, inputs, outputs, base + frame.callee_offsets.get(each, 0)
                )
        return steps, [place(array_of(x)) for x in computation.results]

    def _steps(
        self, x: Instruction, inputs: list[Place], outputs: list[Place], base: int
    ) -> list[Step]:
        if x.opcode == "fusion":
            return (
                [Launch(self.kernels.number(x), self._bind(inputs + outputs))]
                if x.shape.nbytes
                else []
            )
        if x.opcode == "custom-call":
            self.program.custom_calls.append(x)
            return [Call(len(self.program.custom_calls) - 1, self._bind(inputs + outputs))]
        if x.opcode == "while":
            body, _ = self.write(x.called[1], inputs, inputs, base)
            if "trips" in x.attrs:
                return [Loop(body, x["trips"], [], 0)]
            condition, predicate = self.write(x.called[0], inputs, [], base)
            return [Loop(body, None, condition, self._bind(predicate))]
        branches, first = [], 1
        for branch, argument in zip(x.called, x.operands[1:], strict=True):
            branches.append(
                self.write(branch, inputs[first : first + len(argument.operands)], outputs, base)[0]
            )
            first += len(argument.operands)
        return [Switch(self._bind(inputs[:1]), branches)]


def build_host_program(module: Module, kernels: KernelTable) -> HostProgram:
    writer, entry = _Writer(module, kernels), module.entry
    results = [Place(Binding.RESULT, n) for n in range(len(entry.results))]
    # A donated parameter is read from its result's memory, which the runtime fills if it must.
    donated = {number: results[result] for result, number in module.aliases.items()}
    arguments = [donated.get(n, Place(Binding.PARAMETER, n)) for n in range(len(entry.parameters))]
    writer.program.steps, _ = writer.write(entry, arguments, results, 0)
    writer.program.arena_bytes = writer.frames[entry].size
    return writer.program
