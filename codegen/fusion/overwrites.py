"""Which reads must stay out of a kernel, since an update in place would then need a copy."""

from collections.abc import Callable, Container, Iterable

from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.ops import OPS


def _updated_by(x: Instruction) -> list[Instruction]:
    return x.operands[: OPS[x.opcode].updated_operands(x)]


class Overwrites:
    """Sets of the arrays that are updated in place, with a bit for each.

    Those with a `generated` opcode are left out, since kernels make them and do not read them.
    """

    def __init__(
        self,
        computation: Computation,
        may_be_inlined: Callable[[Instruction], bool],
        generated: Container[str],
    ) -> None:
        arrays = (y for x in computation.instructions for y in _updated_by(x))
        stored = dict.fromkeys(x for x in arrays if x.opcode not in generated)
        self._bits = {x: 1 << n for n, x in enumerate(stored)}
        self._read: dict[Instruction, int] = {}
        self._gone: dict[Instruction, int] = {}  # Overwritten by the time that its operands are.
        for x in computation.instructions if stored else ():
            read, gone = 0, 0
            for operand in x.operands:
                read |= self._read[operand]
                gone |= self._gone[operand] | self._set_of(_updated_by(operand))
            self._read[x], self._gone[x] = self._set_of([x]) | read * may_be_inlined(x), gone

    def _set_of(self, arrays: Iterable[Instruction]) -> int:
        return sum({self._bits.get(x, 0) for x in arrays})

    def at_risk(self, update: Instruction) -> list[Instruction]:
        """Its operands that are, or may read, what it overwrites."""
        updated = _updated_by(update)
        overwritten = self._set_of(updated)
        operands = update.operands if updated else ()
        return [x for x in operands if x in updated or self._read.get(x, 0) & overwritten]

    def is_too_late(self, x: Instruction, users: Iterable[Instruction]) -> bool:
        """Whether `x` reads part of an array that is overwritten before one of `users` can run."""
        if not self._bits or x.shape.is_tuple:
            return False
        larger = (y for y in x.operands if y in self._bits and y.shape.size > x.shape.size)
        read = self._set_of(larger) & ~self._gone[x]
        return bool(read) and any(self._gone[each] & read for each in users)
