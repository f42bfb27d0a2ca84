"""Leaves no `call`. Afterwards each loop body and branch has exactly one caller."""

from jax_kiln.codegen.expansions.calls import inline_all
from jax_kiln.hlo.ir import Module


def inline_calls(module: Module) -> bool:
    return inline_all(module)
