"""What every op defines, and the table of all ops. The definitions are in `hlo/ops`."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value
from jax_kiln.hlo.shape import Shape
from jax_kiln.support.errors import InvalidArgument, Unimplemented

Evaluate = Callable[[Computation, Sequence[Any]], Any]
Signature = tuple[list[DType], list[DType]]
"""The types of a function's parameters, and of its results."""


class Category(enum.Enum):
    """How the compiler treats an op."""

    ELEMENTWISE = enum.auto()
    MOVEMENT = enum.auto()
    """An index map: it only chooses which element to read."""
    REDUCTION = enum.auto()
    """Each element is a fold over many."""
    WHOLE = enum.auto()
    """It writes its own loops, so it can only be the root of a kernel."""
    EXPANDED = enum.auto()
    """A pass rewrites it as other ops."""
    HOST = enum.auto()
    """Structure and control flow, which the host program carries out."""


class Op:
    opcode: str
    category: Category
    arity: int | None = None
    is_transcendental = False

    def infer(self, instruction: Instruction) -> Shape:
        """The shape rule. It reads `instruction.shape` only for what operands cannot tell."""
        raise NotImplementedError

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        """The meaning, on NumPy arrays and tuples of them."""
        raise Unimplemented(f"The reference evaluator cannot run {self.opcode}.")

    def flops(self, instruction: Instruction) -> int:
        """Arithmetic operations for one whole result, counted as XLA counts them."""
        return 0

    def work(self, instruction: Instruction) -> float:
        """Roughly how many machine instructions one element of the result takes."""
        return 0

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        """The element at `index` of each result."""
        raise NotImplementedError

    def write(self, b: KernelBuilder, instruction: Instruction) -> None:
        """Writes the whole result. Ops with this method are the roots of their kernels."""
        raise NotImplementedError

    def updated_operands(self, instruction: Instruction) -> int:
        """How many leading operands `write` expects to find in its results already."""
        return 0


OPS: dict[str, Op] = {}

OpClass = TypeVar("OpClass", bound=type[Op])


def define(
    opcode: str, category: Category, arity: int | None = None
) -> Callable[[OpClass], OpClass]:
    def register(cls: OpClass) -> OpClass:
        op = OPS[opcode] = cls()
        op.opcode, op.category, op.arity = opcode, category, arity
        return cls

    return register


def require(condition: object, rule: str) -> None:
    """Checks one clause of a shape rule. The verifier adds which instruction broke it."""
    if not condition:
        raise InvalidArgument(rule)


def require_callees(instruction: Instruction, *signatures: Signature) -> None:
    """For an op that applies functions of scalars."""
    require(len(instruction.called) == len(signatures), f"it calls {len(signatures)} computations")
    for callee, wanted in zip(instruction.called, signatures, strict=True):
        shapes = [x.shape for x in callee.parameters], callee.root.shape.leaves()
        if shapes != tuple([Shape(dtype) for dtype in side] for side in wanted):
            raise InvalidArgument(f"{callee.name} must take {wanted[0]} and return {wanted[1]}")


def require_dimensions(dimensions: Sequence[int], rank: int) -> None:
    if dimensions and len(set(dimensions).intersection(range(rank))) < len(dimensions):
        raise InvalidArgument(f"{dimensions} are not distinct dimensions below {rank}")
