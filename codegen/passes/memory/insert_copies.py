"""Makes updates in place safe, and gives each result memory of its own.

Afterwards nothing overwrites an array that is read later or is not its to change, and each result
can be computed right where it has to end up.
"""

import collections

from jax_kiln.codegen.analysis import dataflow
from jax_kiln.codegen.analysis.dataflow import Liveness, MayShare, Output, array_of, inputs_of
from jax_kiln.codegen.analysis.loop_state import invariant_numbers
from jax_kiln.hlo.builder import Builder, copy_of
from jax_kiln.hlo.ir import Computation, Instruction, Module, Source

_FILLING = ("constant", "broadcast")
_STILL_NEEDED = "it is updated while its old value is still needed"
_NOT_OURS = "it is updated, but the original is an argument or a constant, and must stay"
_HELD_TWICE = "the same value is kept in two places"


def _is_borrowed(array: Output) -> bool:
    return dataflow.is_given(array.instruction)


def _copy(b: Builder, x: Instruction, cause: str, source: Source | None = None) -> Instruction:
    """An array that is filled with one value is filled again, which reads nothing."""
    if x.opcode == "fusion" and all(each.opcode in _FILLING for each in x.called[0].instructions):
        again = x.clone([])
        again.name, again.called = x.name, (copy_of(x.called[0]),)
        return b.append(again)
    return dataflow.copy(b, x, x.shape, cause, source)


def _copy_overwritten_inputs(computation: Computation, homes: dict[int, Output]) -> None:
    last_reader = {array_of(x): each for each in computation.instructions for x in inputs_of(each)}
    results, writable = set(map(array_of, computation.results)), set(homes.values())
    b = Builder()
    for each in computation.instructions:
        inputs, copies = inputs_of(each), {}
        arrays = [array_of(x) for x in inputs]
        counts = collections.Counter(arrays)
        for number in dataflow.overwritten_inputs(each).values():
            array = arrays[number]
            is_ours = array in writable or not _is_borrowed(array)
            is_last = last_reader[array] is each and array not in results
            if array.shape.nbytes and not (is_ours and is_last and counts[array] == 1):
                x, cause = inputs[number], _STILL_NEEDED if is_ours else _NOT_OURS
                copies[number] = _copy(b, x, cause, each.source)
                counts[array] -= 1
        dataflow.replace_inputs(b, each, copies)
        b.append(each)
    computation.instructions = b.instructions


def _copy_results(computation: Computation, numbers: list[int], cause: str) -> None:
    b, results = Builder(), list(computation.results)
    b.instructions = computation.instructions
    for number in numbers:
        results[number] = _copy(b, results[number], cause)
    dataflow.replace_results(b, computation, results)


def _place_results(
    computation: Computation, homes: dict[int, Output], unchanged: set[int], may_share: MayShare
) -> None:
    liveness, seen, foreign = Liveness(computation, may_share), set(), []
    for number, result in enumerate(computation.results):
        chain = liveness.chain(result)
        if number in unchanged or not result.shape.nbytes or chain == homes.get(number):
            continue
        if _is_borrowed(chain) or chain in seen:
            foreign.append(number)
        seen.add(chain)
    if foreign:
        _copy_results(computation, foreign, _HELD_TWICE)
        liveness = Liveness(computation, may_share)
    chains = [liveness.chain(result) for result in computation.results]
    too_early = [
        number
        for number, home in homes.items()
        if home.shape.nbytes
        and chains[number] != home
        and not liveness.may_follow(home, chains[number])
    ]
    if too_early:
        _copy_results(computation, too_early, _STILL_NEEDED)


def insert_copies(module: Module, may_share: MayShare) -> bool:
    homes = dataflow.result_homes(module)
    loops = [x for computation in homes for x in computation.instructions if x.opcode == "while"]
    # A condition's result is read wherever it is, and an invariant stays where it is.
    unchanged = {loop.called[0]: {0} for loop in loops}
    unchanged |= {loop.called[1]: invariant_numbers(loop) for loop in loops}
    before = sum(len(computation.instructions) for computation in homes)
    for computation, own_homes in homes.items():
        _copy_overwritten_inputs(computation, own_homes)
        _place_results(computation, own_homes, unchanged.get(computation, set()), may_share)
    return sum(len(computation.instructions) for computation in homes) > before
