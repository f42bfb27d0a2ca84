"""Moves out of a loop the copies and transposes that its calls need of invariant arrays.

They appear only with fusion and layouts, long after `simplify_loops` has run.
"""

from jax_kiln.codegen.analysis.dataflow import inputs_of, overwritten_inputs
from jax_kiln.codegen.analysis.loop_state import is_invariant, state_number
from jax_kiln.hlo.builder import Builder, rewrite, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.shape import tuple_shape


def _hoistable(loop: Instruction) -> list[Instruction]:
    """One that a call overwrites would have to be copied at each step anyway."""
    body = loop.called[1]
    calls = [x for x in body.instructions if x.opcode == "custom-call"]
    wanted = {x for call in calls for x in call.operands} - set(body.results)
    changed = {
        inputs_of(x)[n] for x in body.instructions if wanted for n in overwritten_inputs(x).values()
    }
    return [
        x
        for x in body.instructions
        if x in wanted and x not in changed and x.opcode == "fusion" and x.operands and not x.after
        if all(
            (n := state_number(body, each)) is not None and is_invariant(loop, n)
            for each in x.operands
        )
    ]


def _hoist(b: Builder, loop: Instruction) -> Instruction | None:
    if loop.opcode != "while" or not (fusions := _hoistable(loop)):
        return None
    (condition, body), state = loop.called, list(loop.operands[0].operands)
    numbers = {x: len(state) + n for n, x in enumerate(fusions)}
    for x in fusions:
        state.append(b.append(x.clone([state[each["index"]] for each in x.operands])))
        state[-1].name = x.name
    (parameter,), shape = body.parameters, tuple_shape(x.shape for x in state)
    parameter.shape = condition.parameters[0].shape = shape

    def read(inner: Builder, x: Instruction) -> Instruction | None:
        if x is body.root:
            return inner.tuple(
                [*x.operands, *(inner.element(parameter, n) for n in numbers.values())]
            )
        return inner.element(parameter, numbers[x]) if x in numbers else None

    rewrite(body, read)
    longer = b.append(loop.clone([b.tuple(state)]))
    longer.shape = shape
    return longer


def hoist_copies(module: Module) -> bool:
    return rewrite_all(module, _hoist, ["while"])
