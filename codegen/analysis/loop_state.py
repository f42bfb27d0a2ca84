"""What a `while` does with its state: which parts are invariant, and how often it runs."""

import collections
import math

from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import CONTROL_FLOW, Computation, Instruction, Module
from jax_kiln.hlo.shape import Shape, with_size


def state_number(computation: Computation, x: Instruction) -> int | None:
    """Which element of the loop's state `x` is, if any."""
    if x.opcode == "get-tuple-element" and x.operands[0] is computation.parameters[0]:
        return int(x["index"])
    return None


def is_invariant(loop: Instruction, number: int) -> bool:
    body = loop.called[1]
    return state_number(body, body.root.operands[number]) == number


def invariant_numbers(loop: Instruction) -> set[int]:
    return {n for n in range(len(loop.shape.elements)) if is_invariant(loop, n)}


def trips_of(loop: Instruction) -> int | None:
    """The count of `for (i = start; i < limit; i += 1)`, when both ends are constants."""
    condition = loop.called[0]
    test, state = condition.root, loop.operands[0].operands
    if test.opcode != "compare" or test["direction"] != "LT":
        return None
    counter, bound = (state_number(condition, x) for x in test.operands)
    if counter is None or not test.operands[0].dtype.is_integer or condition.has_side_effect:
        return None
    limit = splat_value(test.operands[1])
    if bound is not None and bound in invariant_numbers(loop):
        limit = splat_value(state[bound])
    start, step = _counter(loop, counter) or (0, 0)
    return max(int(limit) - start, 0) if limit is not None and step == 1 else None


def runs_of(module: Module) -> dict[Computation, float]:
    """How often the entry and each body of its control flow run at most, in one run of it."""
    runs = collections.defaultdict[Computation, float](float, {module.entry: 1})
    for computation in reversed(module.host_computations()):
        for x in (x for x in computation.instructions if x.opcode in CONTROL_FLOW):
            trips = x.attrs.get("trips") or trips_of(x) if x.opcode == "while" else 1
            for callee in x.called:
                runs[callee] += runs[computation] * (math.inf if trips is None else max(trips, 1))
    return runs


def _counter(loop: Instruction, number: int) -> tuple[int, int] | None:
    """The start and step of an integer in the state that goes up or down by a constant."""
    body = loop.called[1]
    x, start = body.results[number], splat_value(loop.operands[0].operands[number])
    if x.opcode not in ("add", "subtract") or not x.dtype.is_integer or start is None:
        return None
    step = splat_value(x.operands[1]) if state_number(body, x.operands[0]) == number else None
    return (int(start), int(step) * (1 if x.opcode == "add" else -1)) if step else None


def counters_of(loop: Instruction, trips: int) -> tuple[tuple[int, int, int], ...]:
    """(number, start, step) of each 32-bit counter that does not overflow."""
    numbers = (n for n, shape in enumerate(loop.shape.elements) if shape == Shape(S32))
    counters = ((n, *line) for n in numbers if (line := _counter(loop, n)))
    return tuple(x for x in counters if abs(x[1] + trips * x[2]) < S32.highest)


def readers_of(computation: Computation) -> dict[int, list[Instruction]]:
    """Of each element of the state."""
    users, readers = computation.users(), dict[int, list[Instruction]]()
    for x in computation.instructions:
        if (number := state_number(computation, x)) is not None:
            readers.setdefault(number, []).extend(users[x])
    return readers


def _as_line(loop: Instruction, x: Instruction) -> tuple[int, int] | None:
    """An index's value in the first trip, and what each trip adds to it."""
    body = loop.called[1]
    if (constant := splat_value(x)) is not None:
        return int(constant), 0
    if (number := state_number(body, x)) is not None:
        return _counter(loop, number)
    if x.opcode in ("add", "subtract") and (constant := splat_value(x.operands[1])) is not None:
        line, sign = _as_line(loop, x.operands[0]), 1 if x.opcode == "add" else -1
        return line and (line[0] + sign * int(constant), line[1])
    if x.opcode == "subtract" and (constant := splat_value(x.operands[0])) is not None:
        line = _as_line(loop, x.operands[1])
        return line and (int(constant) - line[0], -line[1])
    return None


def counting_step(loop: Instruction, index: Instruction, trips: int) -> int | None:
    """1 if `index` counts the trips up from 0, and -1 if it counts them down to 0."""
    line = _as_line(loop, index) if trips <= index.dtype.highest else None
    return line[1] if line and line in ((0, 1), (trips - 1, -1)) else None


def _stacked_dimension(loop: Instruction, update: Instruction, trips: int) -> int | None:
    """The one along which the trips write each slice whole, if there is one."""
    stack, part, *starts = update.operands
    for dim, start in enumerate(starts):
        if stack.dims[dim] == trips and part.dims == with_size(stack.dims, dim, 1):
            return dim if counting_step(loop, start, trips) else None
    return None


def filled_stacks(loop: Instruction) -> dict[int, int]:
    """The state that the loop overwrites whole and never reads, each with its stacked dimension."""
    (condition, body), stacks = loop.called, dict[int, int]()
    if not (trips := trips_of(loop)):
        return stacks
    users, readers, tested = body.users(), readers_of(body), readers_of(condition)
    for number, x in enumerate(body.results):
        if x.opcode != "dynamic-update-slice" or state_number(body, x.operands[0]) != number:
            continue
        is_only_written = readers[number] == [x] and users[x] == [body.root]
        is_only_written &= number not in tested and body.results.count(x) == 1
        if is_only_written and (dim := _stacked_dimension(loop, x, trips)) is not None:
            stacks[number] = dim
    return stacks
