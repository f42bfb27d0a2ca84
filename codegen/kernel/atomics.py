"""Recognises colliding updates of integers, which give the same result in any order."""

from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import Load, Primitive, only, reachable
from jax_kiln.hlo.scalar import Opcode, Value

_OPCODES = ("add", "min", "max", "and", "or", "xor")


class AtomicUpdate(NamedTuple):
    opcode: Opcode
    operand: Value
    """What is combined with the element in memory."""


def atomic_update(nest: Nest) -> AtomicUpdate | None:
    """If the nest's points take turns only to fold a value into the element that they store."""
    if not nest.serial or len(nest.stores) != 1:
        return None
    (store,) = nest.stores
    new = store.values[0]
    if not (isinstance(new, Primitive) and new.opcode in _OPCODES and new.dtype.has_atomics):
        return None
    for old, operand in (new.args, new.args[::-1]):
        if isinstance(old, Load) and (old.buffer, old.offset) == (store.buffer, store.offset):
            if all(x.buffer != store.buffer for x in only(Load, reachable([operand]))):
                return AtomicUpdate(new.opcode, operand)
    return None
