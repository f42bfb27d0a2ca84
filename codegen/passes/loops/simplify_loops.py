"""Counts trips, moves invariant work out of loops, and moves constants in."""

import collections
import functools
import math
from typing import Any

from jax_kiln.codegen.analysis.loop_state import (
    counters_of,
    invariant_numbers,
    state_number,
    trips_of,
)
from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.codegen.cost.model import memory_seconds, work_seconds
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder, copy_of, remove_dead_code, rewrite, rewrite_all
from jax_kiln.hlo.ir import CONTROL_FLOW, Computation, Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.shape import tuple_shape

_FREE = "broadcast constant iota load reshape reverse slice transpose".split()
_MOST_EXTRA_BYTES = 128 << 20  # For each loop.
_LEAST_GAIN = 2
_MOST_INDICES = 8


def _is_filled_in(x: Instruction) -> bool:
    """Whether kernels can make `x` from nothing, which beats reading it."""
    if x.opcode == "concatenate" and x.shape.size <= _MOST_INDICES:  # As in `x.at[1:, 2]`.
        return all(splat_value(each) is not None for each in x.operands)
    return x.opcode == "iota" or splat_value(x) is not None


def _has_fixed_indices(x: Instruction) -> bool:
    """As for `x[rows, 0]`. A kernel that sees the pieces need not load or check the fixed ones."""
    is_stack = x.opcode == "concatenate" and x.dtype.is_integer and x.dims[-1] == len(x.operands)
    return is_stack and any(splat_value(each) is not None for each in x.operands)


def is_movable(x: Instruction, is_sure_to_run: bool) -> bool:
    """Work that might fail or never end moves only out of a loop that would have done it."""
    if x.after or x.has_side_effect:
        return False
    if x.opcode == "custom-call":
        is_callback = "callback" in x["target"]
        return not is_callback and (is_sure_to_run or x["target"].startswith("lapack_"))
    if x.opcode in ("while", "conditional"):
        inside = (each for callee in x.called for each in callee.instructions)
        ends = is_sure_to_run or x.opcode == "conditional" or "trips" in x.attrs
        return ends and all(
            y.opcode == "parameter" or is_movable(y, is_sure_to_run) for y in inside
        )
    return OPS[x.opcode].category is not Category.HOST or x.opcode in ("tuple", "get-tuple-element")


def _worth_hoisting(loop: Instruction, is_sure_to_run: bool, target: Target) -> list[Instruction]:
    """The last real work on each invariant path.

    One that is larger than its inputs must fit a budget, and be slower to compute than to read, or
    be a copy that `pack_invariants` asked for.
    """
    body, invariant = loop.called[1], invariant_numbers(loop)
    input_bytes: dict[Instruction, int] = {}
    seconds: dict[Instruction, float] = collections.defaultdict(float)
    for each in body.instructions:
        if state_number(body, each) in invariant or each.opcode == "constant":
            input_bytes[each] = each.shape.nbytes
        elif all(x in input_bytes for x in each.operands) and is_movable(each, is_sure_to_run):
            input_bytes[each] = sum(input_bytes[x] for x in each.operands)
            is_opaque = each.opcode in ("custom-call", "while", "conditional")
            own = math.inf if is_opaque else work_seconds(target, each) if each.shape.nbytes else 0
            if target.is_tiled(each):  # It is stored and read back in any case.
                own += _LEAST_GAIN * memory_seconds(target, each.shape.nbytes)
            seconds[each] = own + max((seconds[x] for x in each.operands), default=0)
    input_bytes.pop(body.root, None)
    needed = {x for each in body.instructions if each not in input_bytes for x in each.operands}
    hoisted, room = [], _MOST_EXTRA_BYTES
    for each in reversed(body.instructions):
        if each in needed and each in input_bytes and state_number(body, each) is None:
            nbytes = each.shape.nbytes
            is_small = nbytes <= max(input_bytes[each], 4096)
            is_slow = seconds[each] > _LEAST_GAIN * memory_seconds(target, nbytes)
            is_wanted = is_small or (nbytes <= room and (is_slow or each.opcode == "copy"))
            is_free = each.opcode in _FREE or _is_filled_in(each) or _has_fixed_indices(each)
            if not is_free and each.shape.is_array and is_wanted:
                hoisted.append(each)
                room -= 0 if is_small else nbytes
            else:
                needed.update(each.operands)
    return hoisted


def copy_chain(b: Builder, x: Instruction, known: dict[Instruction, Instruction]) -> Instruction:
    for each in post_order([x], lambda each: () if each in known else each.operands):
        if each not in known:
            known[each] = b.append(each.clone([known[operand] for operand in each.operands]))
            if each.opcode in CONTROL_FLOW:  # The original may stay, and bodies are never shared.
                known[each].called = tuple(map(copy_of, each.called))
    return known[x]


def _simplify(b: Builder, loop: Instruction, target: Target) -> Instruction | None:
    if loop.opcode != "while":
        return None
    (condition, body), trips = loop.called, trips_of(loop)
    if trips == 0 and loop.has_side_effect:  # No pass removes an effect, even one that never runs.
        return None
    if trips is not None and trips < 2:
        return b.inline(body, loop.operands) if trips else loop.operands[0]

    state, invariant = loop.operands[0].operands, invariant_numbers(loop)
    hoisted = _worth_hoisting(loop, trips is not None, target)
    numbers = {each: state_number(body, each) for each in body.instructions}
    outside = {each: state[n] for each, n in numbers.items() if n is not None}
    kept = [n for n, x in enumerate(state) if n not in invariant or not _is_filled_in(x)]
    places = {old: new for new, old in enumerate(kept)}
    extras = {each: len(kept) + n for n, each in enumerate(hoisted)}
    start = b.tuple([*(state[n] for n in kept), *(copy_chain(b, x, outside) for x in hoisted)])

    for callee in (condition, body):
        (parameter,) = callee.parameters
        parameter.shape = tuple_shape(x.shape for x in start.operands)

        def renumber(
            inner: Builder, x: Instruction, callee: Computation = callee
        ) -> Instruction | None:
            (parameter,) = callee.parameters
            if x is body.root:
                carried = [inner.element(parameter, n) for n in extras.values()]
                return inner.tuple([*(x.operands[n] for n in kept), *carried])
            if x in extras:
                return inner.element(parameter, extras[x])
            if (n := state_number(callee, x)) is None:
                return None
            if n in places:
                return inner.element(parameter, places[n])
            return copy_chain(inner, state[n], {})

        callee.instructions.remove(parameter)
        callee.instructions.insert(0, parameter)
        rewrite(callee, renumber)
        remove_dead_code(callee)

    attrs: dict[str, Any] = {} if trips is None else {"trips": trips}
    simpler = b.make("while", [start], called=loop.called, **attrs)
    if trips is not None:
        simpler.attrs["counters"] = counters_of(simpler, trips)
    results = b.unpack(simpler)
    return b.tuple([x if n in invariant else results[places[n]] for n, x in enumerate(state)])


def simplify_loops(module: Module, target: Target) -> bool:
    return rewrite_all(module, functools.partial(_simplify, target=target), ["while"])
