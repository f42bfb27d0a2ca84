"""On a CPU, leaves unfilled the stacks that a loop overwrites whole, such as a scan's results."""

from jax_kiln.codegen.analysis.loop_state import filled_stacks
from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, rewrite_all
from jax_kiln.hlo.ir import Instruction, Module


def _unfilled(b: Builder, loop: Instruction) -> Instruction | None:
    if loop.opcode != "while":
        return None
    state = list(loop.operands[0].operands)
    if not (idle := [n for n in filled_stacks(loop) if splat_value(state[n]) is not None]):
        return None
    for number in idle:
        state[number] = b.make("allocate", [], state[number].shape)
    return b.append(loop.clone([b.tuple(state)]))


def remove_idle_fills(module: Module, target: Target, is_checked: bool = False) -> bool:
    """A program that `is_checked` looks for NaN in whole arrays, at every step."""
    if is_checked or not isinstance(target, VectorTarget):
        return False
    return rewrite_all(module, _unfilled, ["while"])
