"""On a CPU, shares out the trips of an outermost loop in which no trip needs another.

The loop gets the attribute `tasks`, which the host program acts on. Each trip still runs the same
kernels, so this may depend on the number of threads.
"""

import collections
import dataclasses

from jax_kiln.codegen.analysis.dataflow import (
    Output,
    array_of,
    inputs_of,
    is_given,
    made_by,
    overwritten_inputs,
)
from jax_kiln.codegen.analysis.memories import host_arrays
from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.kernel.lowering import Lowering
from jax_kiln.codegen.kernel.values import Load, only
from jax_kiln.codegen.loops.lowering import steps_in
from jax_kiln.codegen.measurements import UNMEASURED
from jax_kiln.codegen.schedule.dependences import Access, separating_axes
from jax_kiln.codegen.schedule.tasks import MOST_TASKS, SECONDS_PER_TASK
from jax_kiln.codegen.target import FEWEST_FOR_MORE_KERNELS, Target, VectorTarget
from jax_kiln.hlo.builder import Rule, rewrite
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Computation, Instruction, Module

STEPS_WITHOUT_CALLS = "fusion while conditional tuple get-tuple-element parameter constant".split()
ASSUMED_TRIPS = 16  # Of a loop whose length is not known.
MOST_PRIVATE_BYTES = 8 << 20  # Each thread has its own, and `lax.map` is used to save memory.


def _keeps_to_its_part(loop: Instruction, update: Instruction, leaf: int, target: Target) -> bool:
    """Whether no two trips of `update` touch the same element of the result that it changes."""
    b, (state,) = Lowering(target), loop.called[1].parameters
    trip, arrays = b.new_axis(loop["trips"]), list(map(array_of, update.operands))
    counters = {Output(state, n): (trip * by + start).to(S32) for n, start, by in loop["counters"]}
    known = {n: counters[array] for n, array in enumerate(arrays) if array in counters}
    buffers, changed = range(len(arrays) + len(made_by(update))), len(arrays) + leaf
    old = arrays[overwritten_inputs(update)[leaf]]
    names, offsets = {changed, *(n for n, array in enumerate(arrays) if array == old)}, []
    for nest in b.nests_of(update, buffers, known):
        offsets += [x.offset for x in only(Load, nest.values) if x.buffer in names]
        stores = (x for x in nest.stores if x.buffer == changed)
        offsets += [x.offset + n for x in stores for n in range(len(x.values))]
    return bool(offsets and separating_axes(list(map(Access, offsets)), (trip,)))


def has_independent_trips(loop: Instruction, target: Target) -> bool:
    """Whether it changes only counters, and arrays of which each trip has a part to itself."""
    if not loop.attrs.get("counters"):
        return False
    is_plain = all(x.opcode in STEPS_WITHOUT_CALLS for x in steps_in(loop))
    if not is_plain or loop.has_side_effect or "alternating" in loop.attrs:
        return False
    body, counters = loop.called[1], {number for number, _, _ in loop["counters"]}
    readers = collections.defaultdict[Output, set[Instruction]](set)
    for x in body.instructions:
        for operand in inputs_of(x):
            readers[array_of(operand)].add(x)

    def is_in_parts(number: int) -> bool:
        old, new = Output(body.parameters[0], number), array_of(body.results[number])
        update, place = new.instruction, overwritten_inputs(new.instruction).get(new.leaf)
        if update.opcode != "fusion" or update["kind"] == "kCustom" or place is None:
            return False
        is_alone = readers[old] == {update} and not readers[new]
        is_in_place = array_of(update.operands[place]) == old
        return is_alone and is_in_place and _keeps_to_its_part(loop, update, new.leaf, target)

    return all(x.leaf in counters or is_in_parts(x.leaf) for x in made_by(loop))


def _tasks(loop: Instruction, target: Target) -> int:
    """1 if the threads had better share each of its kernels."""
    trips, body = loop["trips"], loop.called[1]
    made = (x for x in steps_in(loop) if not is_given(x))
    private = (y for x in made for y in made_by(x) if y.leaf not in overwritten_inputs(x))
    if sum(array.shape.nbytes for array in private) > MOST_PRIVATE_BYTES:
        return 1
    seconds = trips * Timer(dataclasses.replace(target, threads=1)).total(body)
    if any(x.opcode == "while" and "trips" not in x.attrs for x in steps_in(loop)):
        seconds *= ASSUMED_TRIPS
    shared, timer = loop.clone(loop.operands), Timer(target)
    tasks = shared.attrs["tasks"] = max(min(trips, int(seconds / SECONDS_PER_TASK), MOST_TASKS), 1)
    return tasks if timer(shared) < timer(loop) else 1


def _share(computation: Computation, target: Target) -> bool:
    is_changed = False
    for x in computation.instructions:
        if has_independent_trips(x, target) and (n := _tasks(x, target)) > 1:
            x.attrs["tasks"], is_changed = n, True
        elif x.opcode in ("while", "conditional"):
            is_changed |= any([_share(callee, target) for callee in x.called])
    return is_changed


def rewrite_outside_shared_loops(module: Module, rule: Rule, target: Target) -> bool:
    """Offers `rule` the fusions that all threads will run. A shared loop's have one each."""
    if not isinstance(target, VectorTarget) or target.threads < FEWEST_FOR_MORE_KERNELS:
        return False
    by_model = dataclasses.replace(target, measured=UNMEASURED)

    def visit(computation: Computation) -> bool:
        nested = (x for x in computation.instructions if x.opcode in ("while", "conditional"))
        kept = [
            x for x in nested if not has_independent_trips(x, by_model) or _tasks(x, by_model) < 2
        ]
        inner = [visit(callee) for x in kept for callee in x.called]
        return rewrite(computation, rule, ["fusion"]) or any(inner)

    return visit(module.entry)


def share_loops(module: Module, target: Target) -> bool:
    has_loops = any("trips" in x.attrs for x in module.host_instructions())
    if not has_loops or not isinstance(target, VectorTarget) or target.threads < 2:
        return False
    by_model = dataclasses.replace(target, measured=UNMEASURED)  # No table has one thread's times.
    return not host_arrays(module) and _share(module.entry, by_model)
