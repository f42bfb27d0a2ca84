"""Joins concatenations of concatenations, so that appending in a loop copies each piece once."""

from jax_kiln.hlo.builder import remove_dead_code
from jax_kiln.hlo.ir import Computation, Instruction, Module


def _merge(computation: Computation) -> bool:
    concatenates = [x for x in computation.instructions if x.opcode == "concatenate"]
    if len(concatenates) < 2:
        return False
    users, absorbed = computation.users(), set[Instruction]()
    for x in reversed(concatenates):
        pending, pieces = ([] if x in absorbed else x.operands[::-1]), []
        while pending:
            piece = pending.pop()
            is_alike = piece.opcode == "concatenate" and piece["dimension"] == x["dimension"]
            is_private = len(users[piece]) == 1 and piece is not computation.root
            if (
                is_alike
                and is_private
                and not piece.after
                and users[piece][0].operands.count(piece) == 1
            ):
                absorbed.add(piece)
                pending += reversed(piece.operands)
            else:
                pieces.append(piece)
        x.operands = pieces or x.operands
    remove_dead_code(computation)
    return bool(absorbed)


def merge_concatenates(module: Module) -> bool:
    return any([_merge(each) for each in module.host_computations()])
