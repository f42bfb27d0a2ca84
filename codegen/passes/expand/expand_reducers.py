"""Leaves only reducers and comparators that are elementwise. Ops with others become loops."""

from jax_kiln.codegen.passes.simplify.simplify import simplify_computation
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.reduction import is_elementwise

_LOOPS = {
    "all-reduce": "expand_collective",
    "reduce": "expand_reduce",
    "reduce-scatter": "expand_collective",
    "reduce-window": "expand_reduce_window",
    "scatter": "expand_scatter",
    "sort": "expand_sort",
}


def _needs_loops(x: Instruction) -> bool:
    if x.opcode not in (*_LOOPS, "select-and-scatter") or all(map(is_elementwise, x.called)):
        return False
    for callee in x.called:
        simplify_computation(callee)
    is_empty = not all(
        each.size for each in (*x.shape.leaves(), x.operands[-1].shape, x.operands[0].shape)
    )
    return not is_empty and not all(map(is_elementwise, x.called))


def expand_reducers(module: Module, target: Target) -> bool:
    def expand(b: Builder, x: Instruction) -> Instruction | None:
        if not x.called or not _needs_loops(x):
            return None
        from jax_kiln.codegen.expansions import scatters, serial

        if x.opcode == "select-and-scatter":
            return scatters.expand_select_and_scatter(b, x, target)
        loop: Instruction = getattr(serial, _LOOPS[x.opcode])(b, x)
        return loop

    is_changed = False
    for computation in module.computations():
        while rewrite(computation, expand):  # A select-and-scatter takes two rounds.
            is_changed = True
    return is_changed
