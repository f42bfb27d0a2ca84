"""Adds a small update straight onto a loop's running total.

The gradient of a lookup in a loop is `total + update(zeros)`, which takes time in proportion to
the table. A total that starts at +0 is never -0, so leaving out the zeros changes no sign.
"""

import functools
import math

from jax_kiln.codegen.analysis.loop_state import state_number
from jax_kiln.codegen.analysis.splats import splat_value
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.reduction import monoid

_LEAST_SAVING = 4  # Times that the total must be larger than an update.

Users = dict[Instruction, list[Instruction]]


def _is_plus_zero(x: Instruction) -> bool:
    value = splat_value(x)
    return value == 0 and all(math.copysign(1, part) > 0 for part in (value.real, value.imag))


def _is_sparse(x: Instruction, users: Users) -> bool:
    """Whether it is zeros, with a few additions or one slice written."""
    is_added = x.opcode == "scatter" and monoid(x.called[0]) == "add"
    if not (is_added or x.opcode == "dynamic-update-slice") or len(users[x]) > 1 or x.after:
        return False
    written = x.operands[-1 if is_added else 1]
    return splat_value(x.operands[0]) == 0 and written.shape.size * _LEAST_SAVING <= x.shape.size


def _terms(total: Instruction, users: Users) -> list[Instruction]:
    terms, pending = [], [total]
    while pending:
        x = pending.pop()
        if x.opcode == "add" and (x is total or len(users[x]) == 1) and len({*x.operands}) == 2:
            pending += reversed(x.operands)
        else:
            terms.append(x)
    return terms


def _added(b: Builder, total: Instruction, term: Instruction) -> Instruction:
    if term.opcode == "scatter":
        return b.append(term.clone([total, *term.operands[1:]]))
    _, part, *starts = term.operands
    old = b.make("dynamic-slice", [total, *starts], sizes=part.dims)
    return b.append(term.clone([total, b.apply("add", old, part), *starts]))


def _accumulate(loop: Instruction) -> bool:
    body, plans = loop.called[1], {}
    users, totals = body.users(), dict[Instruction, Instruction]()
    for number, (start, x) in enumerate(zip(loop.operands[0].operands, body.results, strict=True)):
        if x.opcode == "add" and x.dtype is x.dtype.wide and _is_plus_zero(start):
            terms = _terms(x, users)
            sparse = [each for each in terms if _is_sparse(each, users)]
            if sparse and any(state_number(body, each) == number for each in terms):
                plans[x] = [each for each in terms if each not in sparse], sparse

    def accumulate(b: Builder, x: Instruction) -> Instruction | None:
        if x not in plans:
            return None
        dense, sparse = plans[x]
        dense = [totals.get(each, each) for each in dense]  # One total may be a term of another.
        total = functools.reduce(functools.partial(b.apply, "add"), dense)
        totals[x] = functools.reduce(functools.partial(_added, b), sparse, total)
        return totals[x]

    return bool(plans) and rewrite(body, accumulate)


def accumulate_in_place(module: Module) -> bool:
    return any([_accumulate(x) for x in list(module.host_instructions()) if x.opcode == "while"])
