"""The language that ops expand into: what one element of a result is, given its index.

A `Value` is a scalar expression that may depend on axes, which are loop variables. Seen over all
values of its axes, it is a tile. `codegen/kernel` has its subclasses, and implements the two
protocols here.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ir import Computation, Instruction

Number: TypeAlias = int | float | complex
Operand: TypeAlias = "Value | Number"
Opcode: TypeAlias = Literal[
    "add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "fma", "sqrt", "floor", "ceil",
    "round", "and", "or", "xor", "not", "shl", "shr", "popcnt", "clz", "lt", "le", "eq", "ne",
    "scale", "rough_exp2", "rough_reciprocal",
]  # fmt: skip


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Value:
    """Equal expressions are the same object, so `==` is identity and `eq` compares elements.

    Operators are the machine's: `/` on integers is undefined at zero, `>>` follows the sign of
    the type, and `//` and `%` with a constant are for indices.
    """

    builder: ScalarBuilder
    dtype: DType
    args: tuple[Value, ...]
    number: int = dataclasses.field(default=0, init=False)
    """Its rank in order of creation, so arguments have lower numbers than their users."""
    free: int = dataclasses.field(default=0, init=False)
    """A bit for each axis that it depends on."""
    low: int = dataclasses.field(default=0, init=False)
    high: int = dataclasses.field(default=0, init=False)
    """For an index, its inclusive bounds."""

    def __repr__(self) -> str:
        return f"%{self.number}"

    @property
    def extent(self) -> int:
        """The number of values that an axis takes."""
        return self.high + 1

    @property
    def real(self) -> Value:
        return self.args[0] if self.dtype.is_complex else self

    @property
    def imag(self) -> Value:
        return self.args[1] if self.dtype.is_complex else self.like(0)

    def like(self, number: Number) -> Value:
        return self.builder.constant(number, self.dtype)

    def to(self, dtype: DType) -> Value:
        return self.builder.convert(self, dtype)

    def view(self, dtype: DType) -> Value:
        return self.builder.bitcast(self, dtype)

    def widened(self) -> Value:
        return self.builder.convert(self, self.dtype.wide)

    def where(self, if_true: Operand, if_false: Operand) -> Value:
        return self.builder.select(self, if_true, if_false)

    def eq(self, other: Operand) -> Value:
        return self.builder.apply("eq", self, other)

    def ne(self, other: Operand) -> Value:
        return self.builder.apply("ne", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.apply("le", other, self)

    def __add__(self, other: Operand) -> Value:
        return self.builder.apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self.builder.apply("div", other, self)

    def __floordiv__(self, divisor: int) -> Value:
        return self.builder.divide_index(self, divisor)

    def __mod__(self, divisor: int) -> Value:
        return self.builder.wrap_index(self, divisor)

    def __and__(self, other: Operand) -> Value:
        return self.builder.apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.apply("shr", self, other)

    def __neg__(self) -> Value:
        return self.builder.apply("neg", self)

    def __invert__(self) -> Value:
        return self.builder.apply("not", self)

    def __abs__(self) -> Value:
        return self.builder.apply("abs", self)

    __radd__ = __add__
    __rmul__ = __mul__


Index: TypeAlias = tuple[Value, ...]


class ScalarBuilder(Protocol):
    has_scale: bool
    """Whether the machine has `scale`, which is x * 2**n for a float n that is whole."""
    inline_functions: Collection[str]
    """Functions that the library inlines, and so may do better than our own."""

    def constant(self, number: Number, dtype: DType) -> Value: ...

    def apply(self, opcode: Opcode, *args: Operand) -> Value:
        """A machine operation on wide, real types. Numbers take the type of the other arguments.

        min and max are IEEE 754's minimum and maximum, and round takes ties to even. Only GPUs have
        the rough ones, for f32: they are within 2 ulp, and `rough_exp2` gives no subnormals.
        """

    def library(self, function: str, *args: Value) -> Value:
        """A function of the C maths library, by its name for doubles. Slow unless inlined."""

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value: ...

    def rarely(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        """`select`, where `if_true` is a library call: right everywhere, but worth skipping."""

    def convert(self, x: Value, dtype: DType) -> Value:
        """HLO's `convert`, between any two types."""

    def bitcast(self, x: Value, dtype: DType) -> Value:
        """The same stored bytes as another type."""

    def complex(self, real: Value, imag: Value) -> Value: ...

    def index(self, position: int) -> Value: ...

    def divide_index(self, index: Value, divisor: int) -> Value: ...

    def wrap_index(self, index: Value, divisor: int) -> Value: ...

    def clamped_index(self, integer: Value, low: int, high: int) -> Value:
        """An index made from data, forced into [low, high]."""

    def to_index(self, integer: Value, low: int, high: int) -> Value:
        """An index made from data that is known to lie in [low, high]."""

    def cap(self, index: Value, limit: int) -> Value:
        """min(index, limit)."""

    def within(self, index: Value, size: int) -> Value:
        """Whether 0 <= index < size."""


class Write(NamedTuple):
    """Stores `value` at `position` of the result with the number `leaf`, where `mask` holds."""

    leaf: int
    position: Index
    value: Value
    mask: Value | None = None


class KernelBuilder(ScalarBuilder, Protocol):
    def axes(self, extents: Sequence[int], beside: Sequence[Value] = ()) -> Index:
        """Axes that none of `beside` depends on. For an extent of 1, the constant 0."""

    def read(self, instruction: Instruction, index: Sequence[Value], leaf: int = 0) -> Value:
        """An element of an operand. Outside its bounds this is some value, and is harmless."""

    def call(self, computation: Computation, args: Sequence[Value]) -> list[Value]: ...

    def reduce(
        self,
        reducer: Computation,
        axes: Index,
        values: Sequence[Value],
        inits: Sequence[Value],
        ordered: bool = False,
    ) -> list[Value]:
        """Folds `values` over `axes`. In order, if `ordered` or the reducer may not commute."""

    def dot(self, contraction: Instruction, axes: Index, lhs: Value, rhs: Value) -> Value:
        """The sum of `lhs * rhs` over `axes`, in the wide type of `contraction`."""

    def scan(
        self, reducer: Computation, axis: Value, values: Sequence[Value], inits: Sequence[Value]
    ) -> list[Value]:
        """The fold of `values` from the start of `axis` up to and including each position."""

    def argsort(
        self, less: Computation | None, axis: Value, keys: Sequence[Value], run: int = 0
    ) -> Value:
        """Where along `axis` the element that a stable sort puts at each position comes from.

        With `run`, the keys are in sorted runs of that length, and only each pair is merged.
        """

    def fourier(self, axis: Value, z: Value, root: Value) -> Value:
        """The forward transform of `z` along `axis`. `root` is read from a table of them."""

    def eliminate(self, method: str, axes: Index, args: Sequence[Value]) -> list[Value]:
        """The results of `eliminate`, whose matrix has the first two of `axes`."""

    def current(self, leaf: int, index: Index, grid: Index) -> Value:
        """What the result holds now, for a kernel that updates it in place."""

    def write(self, grid: Index, writes: Sequence[Write], serial: Index = ()) -> None:
        """Does `writes` at each point of `grid`. Points that differ on `serial` may collide."""
