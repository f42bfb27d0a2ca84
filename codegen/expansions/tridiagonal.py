"""LAPACK's `gtsv` as loops over the rows, with vectors across the systems and right-hand sides.

It is the same elimination, which exchanges two rows wherever the lower has the larger pivot.
"""

import math
from collections.abc import Callable, Sequence

from jax_kiln.codegen.expansions.lapack import first_failure
from jax_kiln.codegen.expansions.small_matrices import is_column_major
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import F32, F64, PRED, S32
from jax_kiln.hlo.ir import Instruction

Arrays = Sequence[Instruction]
Step = Callable[..., tuple[Arrays, Arrays]]

_TARGETS = {"lapack_sgtsv_ffi": F32, "lapack_dgtsv_ffi": F64}
_FEWEST_LANES = 8
_FEWEST_ELEMENTS = 1 << 12  # Fewer would not pay for compiling three loops.


def _scan(
    b: Builder, step: Step, carry: Arrays, inputs: Arrays, like: Arrays, is_reversed: bool = False
) -> Arrays:
    """`step(b, *carry, *rows)` gives the next carry, and a row of each output."""
    length, first_input, first_output = inputs[0].dims[0], len(carry), len(carry) + len(inputs)

    def body(b: Builder, n: Instruction, *state: Instruction) -> Arrays:
        n = b.apply("subtract", length - 1, n) if is_reversed else n
        given, outputs = state[first_input:first_output], state[first_output:]
        rows = (b.dynamic_slice(x, 0, n, 1) for x in given)
        following, made = step(b, *state[:first_input], *rows)
        written = (b.dynamic_update(x, row, 0, n) for x, row in zip(outputs, made, strict=True))
        return [*following, *given, *written]

    start = [*carry, *inputs, *(b.zeros(x.shape) for x in like)]
    return b.repeat(length, start, body)[first_output:]


def _exchanged(b: Builder, swaps: Instruction, upper: Instruction, lower: Instruction) -> Arrays:
    return b.select(swaps, lower, upper), b.select(swaps, upper, lower)


def _less(b: Builder, x: Instruction, factor: Instruction, y: Instruction) -> Instruction:
    return b.apply("subtract", x, b.apply("multiply", factor, y))


def _factorise_row(b: Builder, *entries: Instruction) -> tuple[Arrays, Arrays]:
    """From two entries of the row that is being reduced, and three of the next."""
    upper, lower = (*entries[:2], b.zeros(entries[0].shape)), entries[2:]
    swaps = b.apply("not", b.compare(b.apply("abs", upper[0]), "GE", b.apply("abs", lower[0])))
    pairs = (_exchanged(b, swaps, *pair) for pair in zip(upper, lower, strict=True))
    pivot, other = zip(*pairs, strict=True)
    factor = b.apply("divide", other[0], pivot[0])
    return [_less(b, other[n], factor, pivot[n]) for n in (1, 2)], [swaps, factor, *pivot]


def _spread(b: Builder, x: Instruction, like: Instruction) -> Instruction:
    return b.broadcast(x, like.dims, (0, 1))


def _eliminate_row(
    b: Builder, upper: Instruction, lower: Instruction, swaps: Instruction, factor: Instruction
) -> tuple[Arrays, Arrays]:
    pivot, other = _exchanged(b, _spread(b, swaps, upper), upper, lower)
    return [_less(b, other, _spread(b, factor, upper), pivot)], [pivot]


def _substitute_row(
    b: Builder, first: Instruction, second: Instruction, x: Instruction, *row: Instruction
) -> tuple[Arrays, Arrays]:
    """`first` and `second` are the two unknowns after this one."""
    diagonal, near, far = (_spread(b, each, x) for each in row)
    x = b.apply("divide", _less(b, _less(b, x, near, first), far, second), diagonal)
    return [x, first], [x]


def _is_well_formed(x: Instruction) -> bool:
    if len(x.operands) != 4 or (rhs := x.operands[3]).shape.rank < 2:
        return False
    wanted = [(_TARGETS[x["target"]], dims) for dims in (*[rhs.dims[:-1]] * 3, rhs.dims)]
    results = [(y.dtype, y.dims) for y in x.shape.leaves()]
    given = [(y.dtype, y.dims) for y in x.operands]
    return given == wanted and results == [*wanted, (S32, rhs.dims[:-2])]


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """For a call whose first three results, the factors, are unused."""
    if x["target"] not in _TARGETS or not isinstance(target, VectorTarget):
        return None
    if not _is_well_formed(x) or not is_column_major(x):
        return None
    if x.operands[3].shape.size < _FEWEST_ELEMENTS:
        return None
    *batch, n, columns = x.operands[3].dims
    if (count := math.prod(batch)) * columns < _FEWEST_LANES or n < 3:
        return None
    below, middle, above = (b.transpose(b.reshape(y, (count, n)), (1, 0)) for y in x.operands[:3])
    rhs = b.transpose(b.reshape(x.operands[3], (count, n, columns)), (1, 0, 2))

    def later(y: Instruction, last: int = n) -> Instruction:
        """Each row's successor. After the last there are zeros, which are never the pivot."""
        return b.pad(b.slice(y, 0, 1, last), 0, 0, n + 1 - last)

    first = [b.slice(y, 0, 0, 1) for y in (middle, above)]
    rows, like = [later(below), later(middle), later(above, n - 1)], [middle] * 4
    flags = b.full(False, PRED, middle.dims)
    swaps, factors, *upper = _scan(b, _factorise_row, first, rows, [flags, *like])
    (y,) = _scan(b, _eliminate_row, [b.slice(rhs, 0, 0, 1)], [later(rhs), swaps, factors], [rhs])
    zeros = b.full(0, rhs.dtype, (1, count, columns))
    (y,) = _scan(b, _substitute_row, [zeros, zeros], [y, *upper], [rhs], is_reversed=True)
    failures = b.apply("and", b.compare(upper[0], "EQ", 0), b.apply("not", swaps))
    info = b.reshape(first_failure(b, b.transpose(failures, (1, 0))), batch)
    solution = b.reshape(b.transpose(y, (1, 0, 2)), x.operands[3].dims)
    return b.tuple([*x.operands[:3], solution, info])
