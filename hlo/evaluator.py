"""The reference evaluator: slow, plain NumPy. It is for tests and constant folding only."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.literal import check_rank
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS


def evaluate_instruction(instruction: Instruction, args: list[Any]) -> Any:
    op = OPS[instruction.opcode]
    check_rank(instruction.shape)
    if op.category is Category.ELEMENTWISE:  # A reducer is applied to whole arrays at once.
        args = list(np.broadcast_arrays(*args))
    with np.errstate(all="ignore"):
        result = op.reference(instruction, args, evaluate)
    return result if isinstance(result, tuple) else np.asarray(result)


def evaluate(computation: Computation, args: Sequence[Any]) -> Any:
    """Arguments and results are arrays, or tuples of them."""
    values = {
        parameter: arg if isinstance(arg, tuple) else np.asarray(arg)
        for parameter, arg in zip(computation.parameters, args, strict=True)
    }
    for each in computation.instructions:
        if each.opcode != "parameter":
            values[each] = evaluate_instruction(each, [values[x] for x in each.operands])
    return values[computation.root]


def leaves(value: Any) -> list[Any]:
    return [x for each in value for x in leaves(each)] if isinstance(value, tuple) else [value]
