"""The base of all elementwise ops, and the helper that defines a simple one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.op import OPS, Category, Evaluate, Op, require
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value
from jax_kiln.hlo.shape import Shape

Expansion = Callable[..., Value]

_ON_SIGNS_AND_PARTS = ("abs", "negate", "complex", "real", "imag")  # These keep subnormals.


class Elementwise(Op):
    def result_dtype(self, instruction: Instruction) -> DType:
        return instruction.operands[-1].dtype

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        raise NotImplementedError

    def infer(self, instruction: Instruction) -> Shape:
        first, *others = instruction.operands
        require(first.shape.is_array, "operands must be arrays")
        require(all(other.dims == first.dims for other in others), "operands differ in shape")
        return Shape(self.result_dtype(instruction), first.dims)

    def flops(self, instruction: Instruction) -> int:
        return 0 if self.is_transcendental else instruction.shape.size

    def work(self, instruction: Instruction) -> float:
        return 1

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        return [self.expand(instruction, [b.read(x, index) for x in instruction.operands])]


_FEWEST_IN_VECTORS = 4


def flush_subnormals(x: Array) -> Array:
    """Compiled code treats subnormal f32 and f64 as zero, so the reference does too."""
    if x.dtype.kind == "c":
        flushed = np.empty_like(x)
        flushed.real, flushed.imag = flush_subnormals(x.real), flush_subnormals(x.imag)
        return flushed
    if x.dtype in (np.float32, np.float64):
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)
    return x


def widen(x: Array) -> Array:
    return flush_subnormals(x.astype(dtypes.BY_NUMPY[x.dtype].wide.numpy, copy=False))


def exactly(x: Array, dtype: DType) -> Array:
    """In double precision, for the reference to sum in. It is complex if `dtype` is."""
    return widen(x).astype(np.complex128 if dtype.is_complex else np.float64)


def cast(x: Array, dtype: DType) -> Array:
    """In a float without NaN it becomes -0, whatever the sign that nothing else would show."""
    if dtype.is_float and dtype.bits < 8:
        x = np.where(np.isnan(x), np.abs(x), x)
    return x.astype(dtype.numpy, copy=False)


def narrow(x: Any, dtype: DType) -> Array:
    wide = flush_subnormals(np.asarray(x).astype(dtype.wide.numpy, copy=False))
    return cast(wide, dtype)


class _Function(Elementwise):
    """A function of same-typed operands. Narrow types are widened, and the result rounded back."""

    def __init__(
        self,
        meaning: Callable[..., Any],
        expansions: dict[str, Expansion],
        work: float,
        result: Callable[[DType], DType],
        library: str | None,
    ) -> None:
        self._library = library
        self._meaning = meaning
        self._expansions = expansions
        self._work = work
        self._result = result

    def result_dtype(self, instruction: Instruction) -> DType:
        dtype = instruction.operands[0].dtype
        require(all(x.dtype is dtype for x in instruction.operands), "operands differ in type")
        require(dtype.kind in self._expansions, f"it is not defined on {dtype}")
        return self._result(dtype)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        if self.opcode in _ON_SIGNS_AND_PARTS and (self.opcode, args[0].dtype.kind) != ("abs", "c"):
            wide_type = instruction.operands[0].dtype.wide.numpy
            result = self._meaning(*(x.astype(wide_type) for x in args))
            return np.asarray(result).astype(instruction.dtype.numpy)
        wide = [widen(x) for x in args]
        if self.is_transcendental and wide[0].dtype.kind in "fc":
            wide = [x.astype(np.promote_types(x.dtype, np.float64)) for x in wide]
        if self.opcode == "remainder":  # It is exact, even where it is subnormal.
            return cast(np.asarray(self._meaning(*wide)), instruction.dtype)
        return narrow(self._meaning(*wide), instruction.dtype)

    def work(self, instruction: Instruction) -> float:
        dtype = instruction.operands[0].dtype
        rounding = 4 if dtype.wide is not dtype else 0
        return self._work * (4 if dtype.is_complex else 1) + rounding

    def expand(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        if self._library and args[0].dtype is dtypes.F64:
            b = args[0].builder
            if instruction.shape.size < _FEWEST_IN_VECTORS or self._library in b.inline_functions:
                return b.library(self._library, *args)
        expansion = self._expansions[args[0].dtype.kind]
        return expansion(*[x.widened() for x in args]).to(instruction.dtype)


def function(
    opcode: str,
    arity: int,
    meaning: Callable[..., Any],
    *,
    work: float = 1,
    transcendental: bool = False,
    result: Callable[[DType], DType] = lambda dtype: dtype,
    library: str | None = None,
    **expansions: Expansion,
) -> None:
    """Defines an op by its NumPy meaning and an expansion for each kind of type it accepts.

    The keywords are `pred`, `integer`, `float` and `complex`. `library` names the C function that
    is sooner for a few f64s, since it can branch and use tables.
    """
    if integer := expansions.pop("integer", None):
        expansions.update(signed=integer, unsigned=integer)
    op = OPS[opcode] = _Function(meaning, expansions, work, result, library)
    op.opcode, op.category, op.arity = opcode, Category.ELEMENTWISE, arity
    op.is_transcendental = transcendental
