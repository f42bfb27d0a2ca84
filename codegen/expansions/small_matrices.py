"""LAPACK's calls on small real matrices, written out so that vectors run across the batch."""

import math
import re
from collections.abc import Sequence
from functools import partial

from jax_kiln.codegen.expansions import factorisations
from jax_kiln.codegen.expansions.elements import Routine, map_columns
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.ir import Instruction

_TARGET = re.compile(r"lapack_[sd](potrf|getrf|trsm|geqrf|orgqr|syevd)_ffi")
_FLAG = re.compile(r"(\w+) = (\d+) : ui8")
_LONG_BATCH = 32
_MOST_STEPS_ALONE, _MOST_STEPS = 100, 800  # Each takes about 0.1 ms to compile.
_FEWEST_LANES = 8
_MOST_IN_A_THREAD = 100
_FEWEST_FOR_JACOBI = 256  # Matrices. It takes long to compile, and its signs are not LAPACK's.
_MOST_SWEEPS = 32  # It converges quadratically, and takes about 5.


def _batch_last(b: Builder, x: Instruction, count: int) -> Instruction:
    """As [elements of a matrix, batch], and stored that way if vectors will read it."""
    turned = b.transpose(b.reshape(x, (count, x.shape.size // count)), (1, 0))
    return turned if count < _FEWEST_LANES else b.barrier(turned)


def _solved(b: Builder, x: Instruction, flags: dict[str, str], count: int) -> Instruction:
    """Each right-hand side is a problem of its own."""
    a, rhs = (_batch_last(b, each, count) for each in x.operands)
    order = (0, 1, 2) if flags["side"] == "L" else (1, 0, 2)
    rhs = b.transpose(b.reshape(rhs, (*x.dims[-2:], count)), order)
    a = b.broadcast(a, (a.dims[0], *rhs.dims[1:]), (0, 2))
    (result,) = map_columns(b, partial(factorisations.substitute, flags), [a, rhs])
    return b.reshape(b.transpose(b.transpose(result, order), (2, 0, 1)), x.dims)


def _diagonalised(b: Builder, n: int, is_upper: bool, a: Instruction) -> list[Instruction]:
    def is_unfinished(b: Builder, sweeps: Instruction, *state: Instruction) -> Instruction:
        operands, either = [state[-1], b.full(False, PRED)], b.binary_function("or", PRED)
        is_wanted = b.make("reduce", operands, called=[either], dimensions=(0, 1))
        return b.apply("and", is_wanted, b.compare(sweeps, "LT", _MOST_SWEEPS))

    def sweep(b: Builder, sweeps: Instruction, *state: Instruction) -> Sequence[Instruction]:
        turned = map_columns(b, partial(factorisations.sweep_jacobi, n), state[:-1])
        return [b.apply("add", sweeps, 1), *turned]

    *state, info = map_columns(b, partial(factorisations.start_jacobi, n, is_upper), [a])
    state = b.loop([b.full(0, S32), *state, b.full(True, PRED, info.dims)], is_unfinished, sweep)
    return [*map_columns(b, partial(factorisations.finish_jacobi, n), state[1:-1]), info]


def routine_of(x: Instruction) -> tuple[str, dict[str, str]] | None:
    """Its name and its flags, for a call of one that kiln knows."""
    if not (named := _TARGET.fullmatch(x["target"])) or not x.operands:
        return None
    if not all(y.shape.size for y in x.operands):
        return None
    if any(len(y.dims) < 2 for y in x.operands[: 1 if named[1] == "orgqr" else None]):
        return None
    return named[1], {name: chr(int(code)) for name, code in _FLAG.findall(x["config"])}


def _is_small(routine: str, count: int, m: int, n: int, target: Target) -> bool:
    if routine == "syevd" and (n < 2 or count < _FEWEST_FOR_JACOBI):
        return False
    reflecting = 2.5 * m * n * min(m, n)
    steps = {
        "potrf": n**3 / 6 + n * n,
        "getrf": 4 / 3 * m * n * min(m, n),
        "trsm": 2 * n * n,
        "geqrf": reflecting,
        "orgqr": reflecting,
        "syevd": 3.5 * n**3,
    }
    # A GPU's thread has too few registers for more, and there a whole block can take a matrix.
    is_long = count >= _LONG_BATCH and (target.has_fast_threads or m * n <= _MOST_IN_A_THREAD)
    return steps[routine] <= (_MOST_STEPS if is_long else _MOST_STEPS_ALONE)


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    if not (named := routine_of(x)):
        return None
    routine, flags = named
    *batch, m, n = x.operands[0].dims
    count, is_upper = math.prod(batch), flags.get("uplo") == "U"
    if not _is_small(routine, count, m, n, target):
        return None
    if routine == "trsm":  # Older versions of JAX pass a factor too.
        return _solved(b, x, flags, count) if len(x.operands) == 2 else None
    direct: dict[str, Routine] = {
        "potrf": partial(factorisations.cholesky, n, is_upper),
        "getrf": partial(factorisations.lu, n),
        "geqrf": partial(factorisations.qr, n),
        "orgqr": partial(factorisations.householder_product, n),
    }
    operands = [_batch_last(b, each, count) for each in x.operands]
    if routine in direct:
        results = map_columns(b, direct[routine], operands)
    else:
        results = _diagonalised(b, n, is_upper, operands[0])
    pairs = zip(results, x.shape.leaves(), strict=True)
    return b.nested(x.shape, (b.reshape(b.transpose(y, (1, 0)), shape.dims) for y, shape in pairs))
