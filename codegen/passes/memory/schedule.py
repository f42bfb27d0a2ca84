"""Orders instructions: as the program had them, except that readers go before overwriters.

Each reader that comes too late would cost a copy of the whole array.
"""

import collections
import heapq

from jax_kiln.codegen.analysis.dataflow import (
    Output,
    array_of,
    inputs_of,
    overwritten_inputs,
    result_homes,
)
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.support.errors import bug


def preferred_predecessors(
    computation: Computation, homes: dict[int, Output]
) -> dict[Instruction, dict[Instruction, int]]:
    """For each overwriter, the readers, each with the bytes to be copied if it comes later."""
    readers: dict[Output, set[Instruction]] = collections.defaultdict(set)
    victims: dict[Instruction, list[Output]] = collections.defaultdict(list)
    for each in computation.instructions:
        inputs = [array_of(x) for x in inputs_of(each)]
        for array in inputs:
            readers[array].add(each)
        victims[each] += [inputs[number] for number in overwritten_inputs(each).values()]
    for number, home in homes.items():
        victims[array_of(computation.results[number]).instruction].append(home)
    return {
        each: {
            reader: array.shape.nbytes
            for array in sorted(arrays, key=lambda array: array.shape.nbytes)
            for reader in readers[array] - {each}
        }
        for each, arrays in victims.items()
        if each.opcode != "parameter"
    }


def _schedule(computation: Computation, homes: dict[int, Output]) -> bool:
    listed = computation.instructions
    places = {each: place for place, each in enumerate(listed)}
    required = {each: {*each.operands, *each.after} for each in listed}
    preferred = collections.defaultdict(dict, preferred_predecessors(computation, homes))
    followers = collections.defaultdict(list)
    for each in listed:
        for earlier in required[each] | preferred[each].keys():
            followers[earlier].append(each)

    def priority(x: Instruction) -> tuple[int, int]:
        """One that would rather wait is a last resort, and the smallest copy is risked first."""
        return 1 + copied[x] if preferred[x] else 0, places[x]

    copied = {each: max(preferred[each].values(), default=0) for each in listed}
    ready = [priority(each) for each in listed if not required[each]]
    heapq.heapify(ready)
    order: dict[Instruction, None] = {}
    while ready:
        chosen = listed[heapq.heappop(ready)[1]]
        if chosen not in order:
            order[chosen] = None
            for each in followers[chosen]:
                required[each].discard(chosen)
                preferred[each].pop(chosen, None)
                if not required[each]:
                    heapq.heappush(ready, priority(each))
    if unplaced := [each for each in listed if each not in order]:
        raise bug(f"the {unplaced[0].opcode} from {unplaced[0].source} cannot be scheduled")
    computation.instructions = list(order)
    return computation.instructions != listed


def schedule(module: Module) -> bool:
    return any([_schedule(*each) for each in result_homes(module).items()])
