"""The host program: what runs when, on which memory. Both back ends share it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jax_kiln.codegen.analysis.dataflow import (
    Output,
    array_of,
    copy,
    inputs_of,
    is_given,
    is_plumbing,
    made_by,
)
from jax_kiln.codegen.analysis.memories import host_arrays
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.host import exchanges
from jax_kiln.codegen.host.buffers import ALIGNMENT, Extent, Frame, assign_buffers, padded
from jax_kiln.codegen.host.races import check_races
from jax_kiln.codegen.host.rebinding import rebound_turns
from jax_kiln.codegen.host.steps import (
    Call,
    Counter,
    Launch,
    Loop,
    Place,
    Sharing,
    Span,
    Start,
    Step,
    Switch,
    Touches,
    Turn,
    Wait,
)
from jax_kiln.codegen.loops.lowering import constants_in
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.literal import LARGE_BYTES, Literal
from jax_kiln.hlo.ops.collectives import DONES, STARTS, transfer_kind
from jax_kiln.hlo.shape import Shape
from jax_kiln.protos import Binding, Message


@dataclasses.dataclass
class HostProgram:
    steps: list[Step] = dataclasses.field(default_factory=list)
    bindings: list[Place] = dataclasses.field(default_factory=list)
    custom_calls: list[Instruction] = dataclasses.field(default_factory=list)
    constants: bytearray = dataclasses.field(default_factory=bytearray)
    pooled: dict[Literal, int] = dataclasses.field(default_factory=dict)
    """Where each literal is in `constants`."""
    large_constants: list[Literal] = dataclasses.field(default_factory=list)
    exchanges: list[Message] = dataclasses.field(default_factory=list)
    frames: dict[Computation, Frame] = dataclasses.field(default_factory=dict)
    arenas: Extent = dataclasses.field(default_factory=Extent)
    guarded: dict[int, int] = dataclasses.field(default_factory=dict)
    """The kernels of launches that have a guard as their last binding, by their first."""
    unguarded: set[int] = dataclasses.field(default_factory=set)
    """The kernels of the other launches."""
    private_bytes: int = 0
    """The most scratch memory that a task of a shared loop needs for itself."""


def _alternating(loop: Instruction) -> dict[int, Shape]:
    return {n: loop.shape.elements[n] for n in loop.attrs.get("alternating", ())}


def _has_step(x: Instruction) -> bool:
    return not (is_given(x) or is_plumbing(x) or x.opcode == "after-all")


class _Writer:
    def __init__(self, module: Module, kernels: KernelTable, speculates: bool) -> None:
        self.program = HostProgram()
        self.kernels, self.speculates = kernels, speculates
        self._guard: Place | None = None
        self.frames = self.program.frames
        self.device_count, self.on_host = module.device_count, host_arrays(module)
        self.origins, self.places = module.steps, module.places
        self._written: set[Computation] = set()
        self._constants: dict[Literal, Place] = {}
        self._endings: dict[Instruction, list[Step]] = {}
        """What is left to do for each transfer that has started."""
        conditions = {x.called[0] for x in module.host_instructions() if x.opcode == "while"}
        for each in module.host_computations():
            self.frames[each] = assign_buffers(
                each, self._workspace_size, self.on_host, kernels.may_share, each in conditions
            )

    def _is_speculative(self, x: Instruction) -> bool:
        """Only kernels can be told to do nothing, once they have been queued."""
        is_tested = self.speculates and x.opcode == "while" and "trips" not in x.attrs
        return is_tested and all(
            each.opcode == "fusion" for each in x.called[1].instructions if _has_step(each)
        )

    def _workspace_size(self, x: Instruction) -> Extent:
        if x.opcode in ("while", "conditional"):
            frames = Extent(*map(max, (0, 0), *(self.frames[callee].size for callee in x.called)))
            spares = sum(padded(shape.nbytes) for shape in _alternating(x).values())
            return frames.plus(Extent(spares + ALIGNMENT * self._is_speculative(x)))
        reduction = exchanges.plan_reduction(x, self.kernels.target)
        return Extent(padded(reduction.staging_bytes) if reduction else 0)

    def _bind(self, places: Sequence[Place]) -> int:
        self.program.bindings += places
        return len(self.program.bindings) - len(places)

    def _constant(self, literal: Literal) -> Place:
        if literal not in self._constants and literal.shape.nbytes > LARGE_BYTES:
            self.program.large_constants.append(literal)
            self._constants[literal] = Place(Binding.CONSTANTS, len(self.program.large_constants))
        elif literal not in self._constants:
            pool = self.program.constants
            pool += bytes(-len(pool) % ALIGNMENT)
            self._constants[literal] = Place(Binding.CONSTANTS, 0, len(pool))
            self.program.pooled[literal] = len(pool)
            pool += literal.bytes.data
        return self._constants[literal]

    def write(
        self,
        computation: Computation,
        arguments: Sequence[Place],
        results: Sequence[Place],
        base: Extent,
    ) -> tuple[list[Step], list[Place]]:
        """The steps, and where the results are afterwards."""
        frame, steps = self.frames[computation], list[Step]()
        is_first_turn = computation not in self._written  # Each run is in only one of the turns.
        self._written.add(computation)

        def place(array: Output) -> Place:
            chain = frame.liveness.chains[array]
            maker = chain.instruction
            if maker.opcode == "parameter":
                return arguments[int(maker["number"]) + chain.leaf]
            if maker.opcode == "constant":
                return self._constant(maker["literal"])
            if maker.opcode == "partition-id":
                numbers = Literal(np.arange(self.device_count, dtype=np.uint32).repeat(4))
                return self._constant(numbers)._replace(space=Binding.DEVICE_NUMBER)
            if chain in frame.results:
                return results[frame.results[chain]]
            if chain in self.on_host:
                return Place(Binding.HOST_ARENA, 0, base.host + frame.offsets.get(chain, 0))
            return Place(Binding.ARENA, 0, base.device + frame.offsets.get(chain, 0))

        for each in computation.instructions:
            if _has_step(each):
                inputs = [place(array_of(x)) for x in inputs_of(each)]
                outputs = [place(array) for array in made_by(each)]
                workspace = base.plus(frame.workspaces.get(each, Extent()))
                new = self._steps(each, inputs, outputs, workspace)
                reads = map(Span, inputs, (x.shape.nbytes for x in inputs_of(each)))
                writes = map(Span, outputs, (x.shape.nbytes for x in made_by(each)))
                touches = Touches(list(reads), list(writes))
                steps += (
                    x._replace(touches=touches) if isinstance(x, Launch | Call | Start) else x
                    for x in new
                )
                self.places |= zip(made_by(each), outputs, strict=True)
                self.origins |= {
                    x.first: (each, self._calls(x) * is_first_turn)
                    for x in new
                    if isinstance(x, Launch | Call | Start)
                }
        return steps, [place(array_of(x)) for x in computation.results]

    def _calls(self, step: Launch | Call | Start) -> int:
        """A kernel's loop programs may be a function each."""
        return self.kernels.summary(step.kernel).calls if isinstance(step, Launch) else 1

    def _exchange(self, exchange: Message, *places: Place) -> tuple[Start, Wait]:
        self.program.exchanges.append(exchange)
        number, first = len(self.program.exchanges) - 1, self._bind(places)
        return Start(number, first), Wait(number, first)

    def _transfer(self, x: Instruction, source: Place, target: Place, staging: int) -> list[Step]:
        exchanges.check_members(x, self.device_count)
        plan = exchanges.plan_reduction(x, self.kernels.target)
        if plan is None:
            return [*self._exchange(exchanges.plain_exchange(x, self.device_count), source, target)]
        folded = Place(Binding.ARENA, 0, staging) if plan.shares_parts else target
        parts = [
            Place(Binding.ARENA, 0, staging + plan.folded_bytes + n * plan.part.nbytes)
            for n in range(plan.members if plan.collect.lends else 1)
        ]
        start, wait = self._exchange(plan.collect, source, parts[0], *parts, folded)
        fold = Launch(self.kernels.number(exchanges.folding_fusion(x, plan)), start.first + 2)
        self.program.unguarded.add(fold.kernel)
        finish = self._exchange(plan.finish, folded, target) if plan.finish else ()
        if not self.kernels.target.shares_memory:
            last = len(self.program.bindings) - 1
            exchanges.describe_reduction(x, plan, last - start.first, fold.first)
        return [start, wait, fold, *finish]

    def _launch(self, fusion: Instruction, places: list[Place]) -> Launch:
        number = self.kernels.number(fusion)
        constants = [self._constant(x["literal"]) for x in constants_in(fusion)]
        flag = [Place(Binding.ARENA)] * self.kernels.summary(number).polls
        first = self._bind(places + constants + flag)
        if self._guard:
            self._bind([self._guard])
            self.program.guarded[first] = number
        else:
            self.program.unguarded.add(number)
        return Launch(number, first)

    def _copy(self, shape: Shape, source: Place, target: Place) -> Launch:
        b = Builder()
        launch = self._launch(copy(b, b.parameter(shape), shape), [source, target])
        touches = Touches([Span(source, shape.nbytes)], [Span(target, shape.nbytes)])
        return launch._replace(touches=touches)

    def _loop(self, x: Instruction, homes: list[Place], base: Extent) -> Loop:
        """State that alternates has a spare buffer, and is copied home if it ends up there."""
        (condition, body), spares = x.called, list(homes)
        for n, shape in _alternating(x).items():
            spares[n] = Place(Binding.ARENA, 0, base.device)
            base = base.plus(Extent(padded(shape.nbytes)))
        # The body may overwrite the predicate itself, so its kernels look at a copy.
        guard = Place(Binding.ARENA, 0, base.device) if self._is_speculative(x) else None
        base = base.plus(Extent(ALIGNMENT if guard else 0))

        def turn(old: list[Place], new: list[Place], ending: list[Step]) -> Turn:
            self._guard = guard
            steps, _ = self.write(body, old, new, base)
            self._guard = None
            if "trips" in x.attrs:
                return Turn([], 0, steps, ending)
            test, (predicate,) = self.write(condition, old, [], base)
            if guard:
                test.append(self._copy(condition.results[0].shape, predicate, guard))
            return Turn(test, self._bind([guard or predicate]), steps, ending, bool(guard))

        # A GPU's runtime needs the launches of a straight run to be bound in their order.
        first, turns = len(bindings := self.program.bindings), [turn(homes, spares, [])]
        own = range(first, len(bindings))
        copies = [self._copy(shape, spares[n], homes[n]) for n, shape in _alternating(x).items()]
        if "rebinds" in x.attrs:
            turns = rebound_turns(turns[0], own, copies, bindings, "trips" in x.attrs)
        elif copies:
            turns.append(turn(spares, homes, list(copies)))
        return Loop(turns, x.attrs.get("trips"))

    def _shared_loop(self, x: Instruction, homes: list[Place], base: Extent) -> Loop:
        """A task's scratch has its bindings, its counters, and then the body's frame."""
        bindings, body = self.program.bindings, x.called[1]
        is_first_turn = body not in self._written
        first = self._bind([Place(Binding.ARENA), *(homes[n] for n, _, _ in x["counters"])])
        steps, _ = self.write(body, homes, homes, base)
        own = range(first, len(bindings))
        for n in own:  # A profiler sees only the whole loop.
            self.origins.pop(n, None)
        self.origins[first], end = (x, int(is_first_turn)), padded(8 * len(own))
        counters = {
            homes[leaf]: Counter(start, step, first + 1 + n, end + n * ALIGNMENT)
            for n, (leaf, start, step) in enumerate(x["counters"])
        }
        frame, size, private = end + len(counters) * ALIGNMENT, self.frames[body].size.device, {}
        for n, place in enumerate(bindings[first:], first):
            if place in counters:
                private[n] = counters[place].offset
            elif place.space == Binding.ARENA and 0 <= place.offset - base.device < size:
                private[n] = frame + place.offset - base.device
        sharing = Sharing(x["tasks"], own, private, list(counters.values()), frame + size)
        self.program.private_bytes = max(self.program.private_bytes, sharing.nbytes)
        return Loop([Turn([], 0, steps, [])], x["trips"], sharing)

    def _steps(
        self, x: Instruction, inputs: list[Place], outputs: list[Place], base: Extent
    ) -> list[Step]:
        if x.opcode in DONES:
            return self._endings.pop(x.operands[0])
        if transfer_kind(x):
            start, *ending = self._transfer(x, inputs[0], outputs[0], base.device)
            if x.opcode not in STARTS:
                return [start, *ending]
            self._endings[x] = ending
            return [start]
        if x.opcode == "fusion" and not x.shape.nbytes:
            return []
        if x.opcode == "fusion":
            return [self._launch(x, inputs + outputs)]
        if x.opcode == "custom-call":
            self.program.custom_calls.append(x)
            return [Call(len(self.program.custom_calls) - 1, self._bind(inputs + outputs))]
        if x.opcode == "while":
            return [(self._shared_loop if "tasks" in x.attrs else self._loop)(x, inputs, base)]
        branches = [self.write(branch, inputs[1:], outputs, base)[0] for branch in x.called]
        return [Switch(self._bind(inputs[:1]), branches)]


def launched_fusions(module: Module) -> list[Instruction]:
    """Those that the host program will run, for a back end that begins on them before it exists."""
    untested = {x.called[0] for x in module.host_instructions() if "trips" in x.attrs}
    computations = (each for each in module.host_computations() if each not in untested)
    steps = (x for each in computations for x in each.instructions)
    return [x for x in steps if x.opcode == "fusion" and x.shape.nbytes]


def build_host_program(
    module: Module, kernels: KernelTable, speculates: bool = False
) -> HostProgram:
    """With `speculates`, a loop's body is queued before the host has read its predicate."""
    writer, entry = _Writer(module, kernels, speculates), module.entry
    results = [Place(Binding.RESULT, n) for n in range(len(entry.results))]
    # A donated parameter is read from its result's memory, which the runtime fills if it must.
    donated = {number: results[result] for result, number in module.aliases.items()}
    arguments = [donated.get(n, Place(Binding.PARAMETER, n)) for n in range(len(entry.parameters))]
    writer.program.steps, _ = writer.write(entry, arguments, results, Extent())
    writer.program.arenas = writer.frames[entry].size
    if kernels.verifies:
        check_races(writer.program.steps)
    return writer.program
