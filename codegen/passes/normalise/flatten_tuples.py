"""Gives control flow one form, so that later passes need no other.

A loop's state, and a branch's argument and result, is a flat tuple. It is built by a `tuple` right
where it is passed, and taken apart only by `get-tuple-element`.
"""

from jax_kiln.hlo.builder import Builder, rewrite, rewrite_all
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.shape import tuple_shape
from jax_kiln.support.errors import Unimplemented

_PASSING_TUPLES = ("while", "conditional", "opt-barrier")


def _flat_callee(callee: Computation, returns_tuple: bool) -> None:
    (old,) = callee.parameters
    b = Builder(old.source)
    parameter = b.parameter(tuple_shape(old.shape.leaves()))
    rebuilt = b.nested(old.shape, iter(b.unpack(parameter)))
    callee.parameters, callee.instructions = [parameter], b.instructions + callee.instructions
    rewrite(callee, lambda _, each: rebuilt if each is old else None)
    if returns_tuple:
        _flat_root(callee)


def _flat_root(computation: Computation) -> None:
    b = Builder(computation.root.source)
    computation.root = b.tuple(b.leaves(computation.root))
    computation.instructions += b.instructions


def _flatten(b: Builder, each: Instruction) -> Instruction | None:
    if each.opcode not in _PASSING_TUPLES:
        return None
    for callee in each.called:
        _flat_callee(callee, each.opcode != "while" or callee is each.called[1])
    selector = each.operands[:1] if each.opcode == "conditional" else []
    args = [b.tuple(b.leaves(x)) for x in each.operands[len(selector) :]]
    flat = b.make(each.opcode, selector + args, called=each.called, **each.attrs)
    return b.nested(each.shape, iter(b.unpack(flat)))


def flatten_tuples(module: Module) -> bool:
    if any(parameter.shape.is_tuple for parameter in module.entry.parameters):
        raise Unimplemented(f"kiln cannot compile {module.name}: one of its parameters is a tuple.")
    rewrite_all(module, _flatten, _PASSING_TUPLES)
    if module.entry.root.shape.is_tuple:
        _flat_root(module.entry)
    return True
