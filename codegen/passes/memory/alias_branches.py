"""Lets a conditional change its operands in place.

All its branches get the same arguments. A result that some branch passes on from an argument, or
makes by updating one, then stays in that argument's memory.
"""

from jax_kiln.codegen.analysis.dataflow import array_of, inputs_of, overwritten_inputs
from jax_kiln.codegen.analysis.loop_state import state_number
from jax_kiln.hlo.builder import Builder, rewrite, rewrite_all
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.shape import Shape


def _renumber(branch: Computation, shape: Shape, numbers: list[int]) -> None:
    (parameter,) = branch.parameters
    parameter.shape = shape

    def renumbered(b: Builder, x: Instruction) -> Instruction | None:
        number = state_number(branch, x)
        return None if number is None else b.element(parameter, numbers[number])

    rewrite(branch, renumbered)


def _origin(result: Instruction) -> int | None:
    """The argument that `result` is, perhaps after updates in place."""
    array = array_of(result)
    while (number := overwritten_inputs(array.instruction).get(array.leaf)) is not None:
        array = array_of(inputs_of(array.instruction)[number])
    return array.leaf if array.instruction.opcode == "parameter" else None


def _alias(b: Builder, x: Instruction) -> Instruction | None:
    if x.opcode != "conditional":
        return None
    selector, *given = x.operands
    arguments = dict.fromkeys(each for argument in given for each in argument.operands)
    places = {each: n for n, each in enumerate(arguments)}
    tuples = [b.tuple(list(arguments)) for _ in given]
    leaves: dict[int, int] = {}  # For an argument, the result that takes it over.
    taken: set[int] = set()
    for branch, old in zip(x.called, given, strict=True):
        _renumber(branch, tuples[0].shape, [places[each] for each in old.operands])
        for leaf, result in enumerate(branch.results):
            origin = _origin(result) if result.shape.nbytes and result.dims else None
            if origin is not None and origin not in leaves and leaf not in taken:
                leaves[origin] = leaf
                taken.add(leaf)
    x.attrs["aliases"] = tuple((leaf, 1 + origin) for origin, leaf in leaves.items())
    return b.append(x.clone([selector, *tuples]))


def alias_branches(module: Module) -> bool:
    return rewrite_all(module, _alias, ["conditional"])
