"""Which arrays a fused computation holds, which share memory, and how long each lives."""

from collections.abc import Callable
from typing import NamedTuple

from jax_kiln.codegen.analysis.loop_state import invariant_numbers, is_invariant
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Computation, Instruction, Module, Source
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import DONES
from jax_kiln.hlo.shape import Shape


class Output(NamedTuple):
    """One result of the instruction that makes it."""

    instruction: Instruction
    leaf: int = 0

    @property
    def shape(self) -> Shape:
        shape = self.instruction.shape
        return shape.elements[self.leaf] if shape.is_tuple else shape


MayShare = Callable[[Instruction, int, int], bool]
"""Whether a fusion still works when (fusion, operand number, result number) are the same memory."""


def array_of(x: Instruction) -> Output:
    if x.opcode != "get-tuple-element":
        return Output(x)
    source, leaf = x.operands[0], x["index"]
    if source.opcode == "while" and is_invariant(source, leaf):
        return array_of(source.operands[0].operands[leaf])
    return Output(source, leaf)


def is_plumbing(x: Instruction) -> bool:
    return x.opcode in ("tuple", "get-tuple-element")


def is_given(x: Instruction) -> bool:
    """Whether its memory is filled before its computation starts."""
    return x.opcode in ("parameter", "constant", "partition-id")


def made_by(x: Instruction) -> list[Output]:
    if is_plumbing(x):
        return []
    invariant = invariant_numbers(x) if x.opcode == "while" else ()
    return [Output(x, leaf) for leaf in range(len(x.shape.leaves())) if leaf not in invariant]


def inputs_of(x: Instruction) -> list[Instruction]:
    """What `x` reads, looking through the tuples that control flow takes."""
    if is_plumbing(x):
        return []
    if x.opcode in DONES:
        return [*x.operands, *x.operands[0].operands]
    operands = x.operands[:2] if x.opcode == "conditional" else x.operands  # See `alias_branches`.
    return [
        leaf for each in operands for leaf in (each.operands if each.opcode == "tuple" else [each])
    ]


def overwritten_inputs(x: Instruction) -> dict[int, int]:
    """For each result that starts out as an input and is changed in place, that input's number."""
    if x.opcode == "while":
        return {array.leaf: array.leaf for array in made_by(x)}
    if "aliases" in x.attrs:
        return dict(x["aliases"])
    if x.opcode in DONES:
        return {0: 0}
    if x.opcode == "fusion":
        root = x.called[0].root
        return {n: n for n in range(OPS[root.opcode].updated_operands(root))}
    return {}


def replace_inputs(b: Builder, x: Instruction, replacements: dict[int, Instruction]) -> None:
    if x.opcode not in ("while", "conditional"):
        x.operands = [replacements.get(n, each) for n, each in enumerate(x.operands)]
    elif replacements:
        inputs = [replacements.get(n, each) for n, each in enumerate(inputs_of(x))]
        if x.opcode == "while":
            x.operands = [b.tuple(inputs)]
        else:
            x.operands = [inputs[0], *(b.tuple(inputs[1:]) for _ in x.called)]


def replace_results(b: Builder, computation: Computation, results: list[Instruction]) -> None:
    """Ends `computation` with what `b` holds, and a root made of `results`."""
    old = computation.root
    if old.opcode == "tuple" and not any(old in each.operands for each in b.instructions):
        b.instructions.remove(old)
    computation.root = b.tuple(results) if old.opcode == "tuple" else results[0]
    computation.instructions = b.instructions


def copy(
    b: Builder, x: Instruction, shape: Shape, cause: str = "", source: Source | None = None
) -> Instruction:
    """`cause` is for reports, and `source` is that of whatever needs the copy."""
    b.source = source or x.source
    fused = b.function("copy", [x.shape], lambda inner, parameter: inner.make("copy", [parameter]))
    fused.root.shape = shape
    fusion = Instruction(
        "fusion", shape, [x], {"kind": "kLoop", "cause": cause}, (fused,), b.source
    )
    fusion.name = "copy_fusion"
    return b.append(fusion)


def joined_in(fusion: Instruction) -> list[Instruction]:
    """The fusions that share this one's launch, if that is all that it is."""
    is_joined = fusion["kind"] == "kCustom"
    return [x for x in fusion.called[0].instructions if x.opcode == "fusion"] if is_joined else []


def is_copy(x: Instruction) -> bool:
    return x.opcode == "fusion" and [each.opcode for each in x.called[0].instructions] == [
        "parameter",
        "copy",
    ]


def result_homes(module: Module) -> dict[Computation, dict[int, Output]]:
    """For each computation, the results that must end up where a parameter began."""
    parameters = module.entry.parameters
    homes = {module.entry: {result: Output(parameters[n]) for result, n in module.aliases.items()}}
    for each in module.host_instructions():
        if each.opcode == "while":
            body = each.called[1]
            homes[body] = {x.leaf: Output(body.parameters[0], x.leaf) for x in made_by(each)}
            homes[each.called[0]] = {}
        for branch in each.called if each.opcode == "conditional" else ():
            pairs = overwritten_inputs(each).items()
            homes[branch] = {leaf: Output(branch.parameters[0], n - 1) for leaf, n in pairs}
    return homes


class Liveness:
    """When each array is last needed.

    Arrays that overwrite one another form a chain, which is named by its first array.
    """

    def __init__(self, computation: Computation, may_share: MayShare) -> None:
        self.may_share = may_share
        self.places = {each: place for place, each in enumerate(computation.instructions)}
        self.chains: dict[Output, Output] = {}
        self.last_use: dict[Output, int] = {}
        self._operands: dict[Instruction, dict[Output, list[int]]] = {}
        for each, place in self.places.items():
            inputs = [self.chain(x) for x in inputs_of(each)]
            overwritten = overwritten_inputs(each)
            for array in made_by(each):
                is_new = array.leaf not in overwritten
                self.chains[array] = array if is_new else inputs[overwritten[array.leaf]]
                self.last_use[self.chains[array]] = place
            self.last_use.update(dict.fromkeys(inputs, place))
        self.last_use.update(dict.fromkeys(map(self.chain, computation.results), len(self.places)))

    def chain(self, x: Instruction) -> Output:
        return self.chains[array_of(x)]

    def may_follow(self, old: Output, new: Output) -> bool:
        """Whether the chain `new` can use the memory of the chain `old`."""
        maker, start = new.instruction, self.places[new.instruction]
        is_never_read = self.last_use[old] == self.places[old.instruction]
        if old.instruction.opcode == "parameter" and is_never_read:
            return True
        if self.last_use[old] != start or maker.opcode != "fusion":
            return self.last_use[old] < start
        if maker not in self._operands:  # A fused loop may have hundreds, and as many results.
            self._operands[maker] = {}
            for n, x in enumerate(maker.operands):
                self._operands[maker].setdefault(self.chain(x), []).append(n)
        numbers = self._operands[maker].get(old, [])
        return bool(numbers) and all(self.may_share(maker, n, new.leaf) for n in numbers)
