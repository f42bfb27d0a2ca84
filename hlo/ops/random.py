"""Random bits. Their only definition is their expansion, so the evaluator runs them after it."""

from jax_kiln.hlo.dtypes import U64
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.op import Category, Op, define, require
from jax_kiln.hlo.shape import Shape


@define("rng-bit-generator", Category.EXPANDED, 1)
class RngBitGenerator(Op):
    """Attribute: `algorithm` (DEFAULT, THREE_FRY or PHILOX). Results: the next state, and bits."""

    def infer(self, instruction: Instruction) -> Shape:
        (state,) = instruction.operands
        require(state.dtype is U64 and state.dims in ((2,), (3,)), "the state is not u64[2 or 3]")
        require(instruction.shape.leaves()[:-1] == [state.shape], "the new state differs in shape")
        return instruction.shape
