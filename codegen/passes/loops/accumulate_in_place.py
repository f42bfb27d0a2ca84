"""Adds small updates straight onto a loop's state.

The gradient of a lookup in a loop is `total + update(zeros)`, which takes time in proportion to
the whole array. Without the zeros, an element that is -0 and gets no update stays so.
"""

import functools

from jax_kiln.codegen.analysis.loop_state import invariant_numbers, state_number
from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.reduction import monoid

_UPDATES = ("dynamic-update-slice", "scatter")
_LEAST_SAVING = 4  # Times that the array must be larger than an update.
_FEWEST_ELEMENTS = 128


def _among_zeros(x: Instruction) -> Instruction | None:
    """What `x` puts into an array of zeros, if that is what it does."""
    if x.opcode == "pad" and all(
        each.edge_padding_low >= 0 <= each.edge_padding_high for each in x["padding"]
    ):
        is_dense = not any(each.interior_padding for each in x["padding"])
        return x.operands[0] if is_dense and splat_value(x.operands[1]) == 0 else None
    if x.opcode not in _UPDATES or x.shape.is_tuple or splat_value(x.operands[0]) != 0:
        return None
    if x.opcode == "scatter":
        return x.operands[2] if monoid(x.called[0]) == "add" else None
    return x.operands[1]


def _added(b: Builder, total: Instruction, term: Instruction) -> Instruction:
    if term.opcode == "scatter":
        return b.append(term.clone([total, *term.operands[1:]]))
    if term.opcode == "pad":
        part, starts = (
            term.operands[0],
            [b.full(each.edge_padding_low, S32) for each in term["padding"]],
        )
    else:
        _, part, *starts = term.operands
    old = b.make("dynamic-slice", [total, *starts], sizes=part.dims)
    return b.make("dynamic-update-slice", [total, b.apply("add", old, part), *starts])


def _accumulate(loop: Instruction) -> bool:
    body, invariant = loop.called[1], invariant_numbers(loop)
    users, sparse = body.users(), dict[Instruction, list[Instruction]]()

    def is_stored(x: Instruction) -> bool:
        return x.opcode in _UPDATES or state_number(body, x) not in (None, *invariant)

    def accumulate(b: Builder, x: Instruction) -> Instruction | None:
        """`sparse` has the terms of each sum of small updates that has only one use."""
        is_own = len(users[x]) == 1 and not x.after
        if is_own and (part := _among_zeros(x)) and x.dtype is x.dtype.wide:
            if max(part.shape.size * _LEAST_SAVING, _FEWEST_ELEMENTS) <= x.shape.size < S32.highest:
                sparse[x] = [x]
        if x.opcode != "add" or x.operands[0] is x.operands[1]:
            return None
        total, terms = sorted(x.operands, key=sparse.__contains__)
        if total in sparse and is_own:
            sparse[x] = sparse[total] + sparse[terms]
        elif terms in sparse and is_stored(total):
            return functools.reduce(functools.partial(_added, b), sparse[terms], total)
        return None

    return rewrite(body, accumulate, ["add"])


def accumulate_in_place(module: Module) -> bool:
    return any([_accumulate(x) for x in list(module.host_instructions()) if x.opcode == "while"])
