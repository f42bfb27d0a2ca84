"""Keeps one copy of what a loop stacks the same at every step.

JAX's gradient of a scan saves whatever its body made from the weights, such as `w.T`, once for
each step. Such a stack is a broadcast, and a loop that reads slices of it needs only the one.
"""

import functools
from collections.abc import Callable

from jax_kiln.codegen.analysis.loop_state import (
    filled_stacks,
    invariant_numbers,
    readers_of,
    state_number,
)
from jax_kiln.codegen.passes.loops.simplify_loops import copy_chain, is_movable
from jax_kiln.codegen.passes.simplify.simplify import simplify
from jax_kiln.hlo.builder import Builder, remove_dead_code, rewrite, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.shape import tuple_shape

Change = Callable[[Builder, Instruction], dict[int, Instruction]]
"""Changes a loop, and gives what now stands for some of its results."""


def _as_broadcasts(b: Builder, loop: Instruction) -> dict[int, Instruction]:
    """The stacks that the loop need not write, and no longer does."""
    body, state = loop.called[1], loop.operands[0].operands
    if not (filled := filled_stacks(loop)):
        return {}
    invariant = invariant_numbers(loop)
    outside = {x: state[n] for x in body.instructions if (n := state_number(body, x)) in invariant}
    same, stacks = set(outside), {}
    for x in body.instructions:
        if x.opcode != "parameter" and same.issuperset(x.operands) and is_movable(x, True):
            same.add(x)
    for number, dim in filled.items():
        if dim == 0 and (x := body.results[number]).operands[1] in same:
            part = b.reshape(copy_chain(b, x.operands[1], outside), x.dims[1:])
            stacks[number] = b.broadcast(part, x.dims, range(1, x.shape.rank))
    for number in stacks:
        body.root.operands[number] = body.results[number].operands[0]
    remove_dead_code(body)
    return stacks


def _repeats_one_slice(x: Instruction) -> bool:
    return x.opcode == "broadcast" and min(x["dimensions"], default=0) > 0


def _with_single_parts(b: Builder, loop: Instruction) -> dict[int, Instruction]:
    """The stacks in whose place the loop now carries what they repeat."""
    (condition, body), state = loop.called, list(loop.operands[0].operands)
    readers, tested, stacks = readers_of(body), readers_of(condition), {}
    for number in sorted(invariant_numbers(loop) - tested.keys()):
        if (
            _repeats_one_slice(stack := state[number])
            and body.results.count(body.results[number]) < 2
        ):
            slices = [x for x in readers[number] if x is not body.root]
            if {(x.opcode, x.dims) for x in slices} == {("dynamic-slice", (1, *stack.dims[1:]))}:
                stacks[number], state[number] = stack, stack.operands[0]
    if not stacks:
        return {}
    loop.operands = [b.tuple(state)]
    loop.shape = body.root.shape = tuple_shape(x.shape for x in state)
    condition.parameters[0].shape = body.parameters[0].shape = loop.shape

    def read(b: Builder, x: Instruction) -> Instruction | None:
        if (number := state_number(body, x)) in stacks:
            x.shape = state[number].shape
        if x.opcode == "dynamic-slice" and (number := state_number(body, x.operands[0])) in stacks:
            kept = [dim - 1 for dim in stacks[number]["dimensions"]]
            return b.reshape(b.broadcast(x.operands[0], x.dims[1:], kept), x.dims)
        return None

    rewrite(body, read)
    return stacks


def _unstack(change: Change, b: Builder, loop: Instruction) -> Instruction | None:
    if loop.opcode != "while" or not (stacks := change(b, loop)):
        return None
    results = b.unpack(b.append(loop.clone(loop.operands)))
    return b.tuple([stacks.get(number, x) for number, x in enumerate(results)])


def unstack_invariants(module: Module) -> bool:
    """Each round gets through one level of a nest of loops."""
    is_changed = False
    for change in (_as_broadcasts, _with_single_parts):
        while rewrite_all(module, functools.partial(_unstack, change), ["while"]):
            simplify(module)
            is_changed = True
    return is_changed
