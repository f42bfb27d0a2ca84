"""`rng-bit-generator`, by the Philox 4x32-10 and Threefry 2x32-20 of Salmon et al. (2011).

The state is a key, then a counter. How the words are dealt out to elements follows XLA.
"""

import math

from jax_kiln.codegen.target import Target
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import U32, U64
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import with_size
from jax_kiln.support.integers import ceil_div

_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA


def _halves(b: Builder, x: Instruction) -> list[Instruction]:
    return [b.convert(x, U32), b.convert(b.apply("shift-right-logical", x, 32), U32)]


def _joined(b: Builder, low: Instruction, high: Instruction) -> Instruction:
    return b.apply("or", b.convert(low, U64), b.apply("shift-left", b.convert(high, U64), 32))


def _philox(b: Builder, words: list[Instruction], key: list[Instruction]) -> list[Instruction]:
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(b, b.apply("multiply", b.convert(word, U64), factor))
            for word, factor in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        first, third = b.apply("xor", high1, words[1]), b.apply("xor", high0, words[3])
        words = [b.apply("xor", first, key[0]), low1, b.apply("xor", third, key[1]), low0]
        key = [b.apply("add", *pair) for pair in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return words


def _threefry(b: Builder, words: list[Instruction], key: list[Instruction]) -> list[Instruction]:
    keys = [*key, b.apply("xor", b.apply("xor", *key), _THREEFRY_PARITY)]
    x, y = (b.apply("add", word, part) for word, part in zip(words, key, strict=True))
    for step in range(20):
        x, turn = b.apply("add", x, y), _THREEFRY_ROTATIONS[step % 8]
        high, low = b.apply("shift-left", y, turn), b.apply("shift-right-logical", y, 32 - turn)
        y = b.apply("xor", x, b.apply("or", high, low))
        if step % 4 == 3:
            n = step // 4 + 1
            x = b.apply("add", x, keys[n % 3])
            y = b.apply("add", y, b.apply("add", keys[(n + 1) % 3], n))
    return [x, y]


def _interleaved(b: Builder, words: list[Instruction], dim: int, size: int) -> Instruction:
    dims = words[0].dims
    columns = [b.reshape(x, (*dims[: dim + 1], 1, *dims[dim + 1 :])) for x in words]
    stacked = b.concatenate(columns, dim + 1)
    return b.slice(b.reshape(stacked, with_size(dims, dim, dims[dim] * len(words))), dim, 0, size)


def _threefry_bits(
    b: Builder, state: list[Instruction], dims: tuple[int, ...], is_wide: bool
) -> tuple[list[Instruction], Instruction]:
    """Each block gives one 64-bit element, or two neighbours along an even or else the
    longest dimension."""
    dims = dims or (1,)
    dim = next((d for d, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
    blocks = dims if is_wide else with_size(dims, dim, ceil_div(dims[dim], 2))
    count = math.prod(blocks)
    counters = b.apply("add", b.reshape(b.iota([count], 0, U64), blocks), state[1])
    words = _threefry(b, _halves(b, counters), _halves(b, state[0]))
    bits = _joined(b, *words) if is_wide else _interleaved(b, words, dim, dims[dim])
    return [state[0], b.apply("add", state[1], count), *state[2:]], bits


def _philox_bits(
    b: Builder, state: list[Instruction], size: int, is_wide: bool
) -> tuple[list[Instruction], Instruction]:
    count = ceil_div(size, 2 if is_wide else 4)

    def advanced(by: Instruction | int) -> list[Instruction]:
        """The counter has 128 bits. With a short state, the key stands in for the upper half."""
        low = b.apply("add", state[1], by)
        carry = b.convert(b.compare(low, "LT", state[1]), U64)
        return [low, b.apply("add", state[2 % len(state)], carry)]

    words = [word for part in advanced(b.iota([count], 0, U64)) for word in _halves(b, part)]
    words = _philox(b, words, _halves(b, state[0]))
    if is_wide:
        words = [_joined(b, *words[:2]), _joined(b, *words[2:])]
    return [state[0], *advanced(count)][: len(state)], _interleaved(b, words, 0, size)


def expand(b: Builder, x: Instruction, target: Target) -> Instruction:
    (operand,), shape = x.operands, x.shape.elements[1]
    state = [b.reshape(b.slice(operand, 0, n, n + 1), ()) for n in range(operand.dims[0])]
    if x["algorithm"] == "THREE_FRY":
        state, bits = _threefry_bits(b, state, shape.dims, shape.dtype.bits == 64)
    else:
        state, bits = _philox_bits(b, state, shape.size, shape.dtype.bits == 64)
    bits = b.convert(b.reshape(bits, shape.dims), dtypes.integer(shape.dtype.bits, signed=False))
    following = b.concatenate([b.reshape(word, [1]) for word in state], 0)
    return b.tuple([following, b.bitcast(bits, shape.dtype)])
