"""A GPU's sort of long rows: a pass for each digit of the key, from the least significant."""

from jax_kiln.codegen.expansions.scans import scan
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.indexing import GatherNumbers
from jax_kiln.hlo.shape import placed
from jax_kiln.support.integers import ceil_div

BLOCK = 4096
"""The most keys that one block of threads sorts in its registers."""

_MOST_DIGIT_BITS = 8


def _bases(b: Builder, target: Target, digits: Instruction, count: int) -> Instruction:
    """Where each block's keys with each digit go, less where they are once the block is sorted."""
    rows, length = digits.dims
    dims, add = (rows, ceil_div(length, BLOCK), count), b.binary_function("add", S32)
    places = b.iota(digits.dims, 0), b.apply("divide", b.iota(digits.dims, 1), BLOCK), digits
    starts = b.concatenate([b.reshape(x, (rows, length, 1)) for x in places], 2)
    operands = b.full(0, S32, dims), starts, b.full(1, S32, digits.dims)
    numbers = GatherNumbers((), (0, 1, 2), (0, 1, 2), 2)
    counts = b.make("scatter", operands, called=[add], numbers=numbers, unique=False)

    def running(x: Instruction, dim: int) -> Instruction:
        return scan(b, target, add, [x], [b.full(0, S32)], dim)[0]

    over_blocks = running(counts, 1)
    totals = b.reshape(b.slice(over_blocks, 1, dims[1] - 1, dims[1]), (rows, count))
    smaller = b.broadcast(b.apply("subtract", running(totals, 1), totals), dims, (0, 2))
    return b.apply("subtract", b.apply("add", over_blocks, smaller), running(counts, 2))


def argsort(b: Builder, target: Target, key: Instruction, dim: int, bits: int) -> Instruction:
    """The key is unsigned, and below 2 to the power of `bits`."""
    order = [*(d for d in range(key.shape.rank) if d != dim), dim]
    turned, length = b.transpose(key, order), key.dims[dim]
    keys = b.reshape(turned, (key.shape.size // length, length))
    places, width = b.iota(keys.dims, 1), ceil_div(bits, ceil_div(bits, _MOST_DIGIT_BITS))
    for shift in range(0, bits, width):
        digits = b.apply("and", b.apply("shift-right-logical", keys, shift), (1 << width) - 1)
        bases = _bases(b, target, b.convert(digits, S32), 1 << width)
        keys, places = b.unpack(
            b.make("radix-pass", [keys, places, bases], shift=shift, block=BLOCK)
        )
    return b.transpose(b.reshape(places, turned.dims), placed(range(len(order)), order))
