"""Passes a kernel's sizes as arguments, so that other sizes share its cubin.

The source keeps what Triton needs for wide accesses: how far each size is divisible by two.
"""

import collections
import math
from collections.abc import Hashable

from jax_kiln.codegen.kernel.ir import Store
from jax_kiln.codegen.kernel.values import (
    Accumulation,
    Affine,
    Axis,
    Constant,
    Load,
    Primitive,
    Quotient,
    Remainder,
    Select,
    only,
)
from jax_kiln.codegen.loops.ir import LoopProgram, Matmul, nests_of, walk
from jax_kiln.codegen.size_limits import LARGEST, LARGEST_COUNT, SHORTEST
from jax_kiln.hlo.dtypes import F32, PRED, S32, S64
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div

WIDEST_ACCESS = 16
"""In bytes."""

_MOST_ARGUMENTS = 256  # A launch has 4 KiB for these, its pointers and its tensor maps.
_GAINING_NOTHING = ("add", "sub", "min", "max", "lt", "le")  # From a literal operand.


class Sizes:
    """The 32-bit arguments of one kernel, which are named `s0`, `s1` and so on."""

    def __init__(self, most: int = _MOST_ARGUMENTS) -> None:
        self.numbers, self._most, self._names = list[int](), most, dict[Hashable, str]()

    def argument(self, owner: Hashable, number: int, alignment: int = 1) -> str:
        """An expression for `number`. Equal numbers of two owners may differ at another size."""
        if (key := (owner, number, alignment)) not in self._names:
            if not ~LARGEST <= number <= LARGEST or len(self.numbers) >= self._most:
                return str(number)
            name, factor = f"s{len(self.numbers)}", math.gcd(number, alignment)
            self.numbers.append(number // factor)
            self._names[key] = name if factor == 1 else f"({name} * {factor})"
        return self._names[key]

    def quotient(self, owner: Hashable, dividend: str, divisor: int) -> str:
        """Of a number below 2^31, by a multiply and a shift, as if the divisor were literal."""
        if divisor > LARGEST or len(self.numbers) + 2 > self._most:
            return f"{dividend} // {divisor}"
        shift = (divisor - 1).bit_length() - 1
        factor = self.argument((owner, "factor"), ceil_div(1 << 32 + shift, divisor) - (1 << 32))
        high = f"tl.umulhi({dividend}.to(tl.uint32), {factor}.to(tl.uint32))"
        return f"({high}.to(tl.int32) >> {self.argument((owner, 'shift'), shift)})"


def alignments(program: LoopProgram, values: list[Value]) -> dict[Value, int]:
    """For each of its `values`, the power of two up to which its divisibility widens an access."""
    wanted = collections.defaultdict[Value, int](lambda: 1)
    stores = [x for nest in nests_of(program.body) for x in nest.stores]
    touching: list[Load | Store] = [*only(Load, values), *stores]
    accesses = [x for x in touching if x.buffer >= 0]

    def want(value: Value, alignment: int) -> None:
        wanted[value] = max(wanted[value], alignment)

    def pass_down() -> None:
        for value in reversed(values):
            if wanted[value] > 1 and not isinstance(value, Load):
                factors = value.coefficients if isinstance(value, Affine) else [1] * len(value.args)
                for arg, factor in zip(value.args, factors, strict=True):
                    want(arg, wanted[value] // math.gcd(factor, wanted[value]))

    for x in accesses:
        want(x.offset, max(WIDEST_ACCESS // program.buffer(x.buffer).dtype.itemsize, 1))
    pass_down()
    # A wide access needs one mask for all its elements, so tests along its axis count too.
    along = [x for x in only(Axis, values) if wanted[x] > 1]
    tests = [x.mask for x in accesses if x.mask]
    for test in tests:
        if parts := [x for x in test.args if x.dtype is PRED]:
            tests += [x for x in parts if x not in tests]
        else:
            want(test, max((wanted[x] for x in along if x.free & test.free), default=1))
    pass_down()
    return {value: wanted[value] for value in values}


def needs_literals(program: LoopProgram) -> bool:
    """Whether its addresses are so costly that knowing its sizes saves registers, as they are in
    shared memory, and in a convolution."""
    if program.shared or not any(isinstance(each, Matmul) for each in walk(program.body)):
        return bool(program.shared)
    divisions = (x for x in program.values() if isinstance(x, Quotient | Remainder))
    return any(x.divisor.bit_count() > 1 and x.free.bit_count() > 1 for x in divisions)


def sizes_among_constants(values: list[Value]) -> set[Value]:
    """Whole numbers that are only compared, added or chosen, and the counts of means."""
    found, literal = set[Value](), set[Value]()
    for user in values:
        opcode = user.opcode if isinstance(user, Primitive) else ""
        for x in only(Constant, user.args):
            if x.dtype is F32:
                is_size = opcode == "div" and x is user.args[1] and x.literal >= SHORTEST
            else:
                is_plain = opcode in _GAINING_NOTHING or isinstance(user, Select | Accumulation)
                is_size = is_plain and x.dtype in (S32, S64) and x.literal >= 2
            is_size = is_size and x.literal <= LARGEST_COUNT and x.literal % 1 == 0
            (found if is_size else literal).add(x)
    return found - literal
