"""Tuples, calls and control flow: the ops that the host program carries out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo.dtypes import PRED, S32, TOKEN
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.op import Category, Evaluate, Op, define, require
from jax_kiln.hlo.scalar import Index, KernelBuilder, Value
from jax_kiln.hlo.shape import Shape, tuple_shape


def _result_of(callee: Computation, args: Sequence[Instruction]) -> Shape:
    wanted = [p.shape.without_layout() for p in callee.parameters]
    given = [x.shape.without_layout() for x in args]
    require(wanted == given, f"the arguments do not match the parameters of {callee.name}")
    return callee.root.shape.without_layout()


@define("parameter", Category.HOST, 0)
class Parameter(Op):
    """Attribute: `number`."""

    def infer(self, instruction: Instruction) -> Shape:
        return instruction.shape


@define("tuple", Category.HOST)
class Tuple(Op):
    def infer(self, instruction: Instruction) -> Shape:
        return tuple_shape(x.shape for x in instruction.operands)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return tuple(args)


@define("get-tuple-element", Category.HOST, 1)
class GetTupleElement(Op):
    """Attribute: `index`."""

    def infer(self, instruction: Instruction) -> Shape:
        elements = instruction.operands[0].shape.elements
        require(0 <= instruction["index"] < len(elements), "the tuple has no such element")
        element: Shape = elements[instruction["index"]]
        return element

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0][instruction["index"]]

    def element(self, b: KernelBuilder, instruction: Instruction, index: Index) -> list[Value]:
        return [b.read(instruction.operands[0], index, instruction["index"])]


@define("opt-barrier", Category.HOST, 1)
class OptimizationBarrier(Op):
    """Its operand, which no rewrite or fusion may look through."""

    def infer(self, instruction: Instruction) -> Shape:
        return instruction.operands[0].shape

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return args[0]


@define("after-all", Category.HOST)
class AfterAll(Op):
    def infer(self, instruction: Instruction) -> Shape:
        return Shape(TOKEN)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return np.zeros((), TOKEN.numpy)


@define("call", Category.HOST)
class Call(Op):
    def infer(self, instruction: Instruction) -> Shape:
        return _result_of(instruction.called[0], instruction.operands)

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        return evaluate(instruction.called[0], args)


@define("fusion", Category.HOST)
class Fusion(Call):
    """A call that runs as one kernel. Attributes: `kind`, and perhaps the `reason` that it ends."""


@define("while", Category.HOST, 1)
class While(Op):
    """Calls: condition, body. The attribute `trips` is there once the count is known."""

    def infer(self, instruction: Instruction) -> Shape:
        condition, body = instruction.called
        state = instruction.operands[0].shape.without_layout()
        require(_result_of(condition, instruction.operands) == Shape(PRED), "it needs a pred")
        following = _result_of(body, instruction.operands)
        require(following == state, "the body changes the state's shape")
        return state

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        condition, body = instruction.called
        (state,) = args
        while evaluate(condition, [state]):
            state = evaluate(body, [state])
        return state


@define("conditional", Category.HOST)
class Conditional(Op):
    """Operands: an s32 selector, then an argument for each branch. Out of range means the last."""

    def infer(self, instruction: Instruction) -> Shape:
        selector, *args = instruction.operands
        require(selector.shape == Shape(S32), "the selector must be an s32 scalar")
        require(args and len(args) == len(instruction.called), "each branch needs one argument")
        shapes = set(map(_result_of, instruction.called, ([x] for x in args)))
        require(len(shapes) == 1, "the branches return different shapes")
        return shapes.pop()

    def reference(self, instruction: Instruction, args: list[Any], evaluate: Evaluate) -> Any:
        last = len(instruction.called) - 1
        branch = int(args[0]) if 0 <= args[0] <= last else last
        return evaluate(instruction.called[branch], [args[1 + branch]])


@define("custom-call", Category.HOST)
class CustomCall(Op):
    """A call of an FFI handler.

    Attributes: `target`; `config`, an MLIR dictionary as text; `has_side_effect`;
    `operand_layouts` and `result_layouts`, with None for row-major; and `aliases`, pairs of a
    result and the operand that it overwrites. For the partitioner it may have the one `device`
    that runs it, and a `batch_rank` of leading dimensions along which calls are independent.
    """

    def infer(self, instruction: Instruction) -> Shape:
        require(not any(x.shape.is_tuple for x in instruction.operands), "an operand is a tuple")
        results = dict(enumerate(leaf.nbytes for leaf in instruction.shape.leaves()))
        operands = dict(enumerate(x.shape.nbytes for x in instruction.operands))
        for result, operand in instruction["aliases"]:
            fits = results.get(result, -1) == operands.get(operand)
            require(fits, f"result {result} cannot overwrite operand {operand}")
        return instruction.shape
