"""LAPACK's calls on small real matrices, written out so that vectors run across the batch."""

import math
import re
from collections.abc import Sequence
from functools import partial

from jax_kiln.codegen.expansions import factorisations
from jax_kiln.codegen.expansions.elements import Routine, map_columns
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder, branch_number
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.ir import Instruction

_TARGET = re.compile(r"lapack_[sd](potrf|getrf|trsm|geqrf|orgqr|syevd)_ffi")
_FLAG = re.compile(r"(\w+) = (\d+) : ui8")
_LONG_BATCH = 32
_MOST_STEPS_ALONE, _MOST_STEPS = 100, 800  # Each takes about 0.1 ms to compile.
_FEWEST_LANES = 8
_MOST_IN_A_THREAD = 100
_FEWEST_FOR_JACOBI = 256  # Matrices, on a CPU. It takes long to compile.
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


def _is_square_with_its_info(x: Instruction) -> bool:
    a = x.operands[0]
    wanted = [(a.dtype, a.dims), (S32, a.dims[:-2])]
    return a.dims[-1] == a.dims[-2] and [(y.dtype, y.dims) for y in x.shape.leaves()] == wanted


def is_column_major(x: Instruction) -> bool:
    """Whether a call lays out its arrays as LAPACK reads them. One through `jax.ffi` need not."""
    shapes = [*(y.shape for y in x.operands), *x.shape.leaves()]
    rank = max(each.rank for each in shapes)
    by_columns = rank - 2, rank - 1, *reversed(range(rank - 2))
    wanted = [by_columns if each.rank == rank else None for each in shapes]
    return [*x["operand_layouts"], *x["result_layouts"]] == wanted


def routine_of(x: Instruction) -> tuple[str, dict[str, str]] | None:
    """Its name and its flags, for a call of one that kiln knows."""
    if not (named := _TARGET.fullmatch(x["target"])) or not x.operands:
        return None
    if not all(y.shape.size for y in x.operands) or not is_column_major(x):
        return None
    if any(len(y.dims) < 2 for y in x.operands[: 1 if named[1] == "orgqr" else None]):
        return None
    if named[1] == "potrf" and not _is_square_with_its_info(x):
        return None  # Its handler will say what is wrong.
    return named[1], {name: chr(int(code)) for name, code in _FLAG.findall(x["config"])}


def _is_small(routine: str, count: int, m: int, n: int, target: Target) -> bool:
    reflecting = 2.5 * m * n * min(m, n)
    steps = {
        "potrf": n**3 / 6 + n * n,
        "getrf": 4 / 3 * m * n * min(m, n),
        "trsm": 2 * n * n,
        "geqrf": reflecting,
        "orgqr": reflecting,
        "syevd": 3.5 * n**3,
    }
    if routine == "syevd":  # The count must not matter, since its signs are not LAPACK's.
        return n > 1 and steps[routine] <= _MOST_STEPS
    is_long = count >= _LONG_BATCH
    if not target.has_fast_threads:
        # A GPU's thread has too few registers for more, and there a whole block can take a matrix.
        # Its QR spreads NaN further, so the count must not choose that either.
        is_long = (is_long or routine in ("geqrf", "orgqr")) and m * n <= _MOST_IN_A_THREAD
    return steps[routine] <= (_MOST_STEPS if is_long else _MOST_STEPS_ALONE)


def _generated(
    b: Builder, x: Instruction, target: Target, routine: str, flags: dict[str, str]
) -> Instruction:
    *batch, _, n = x.operands[0].dims
    count, is_upper = math.prod(batch), flags.get("uplo") == "U"
    if routine == "trsm":
        return _solved(b, x, flags, count)
    direct: dict[str, Routine] = {
        "potrf": partial(factorisations.cholesky, n, is_upper),
        "getrf": partial(factorisations.lu, n, target.has_fast_threads),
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


def _failing_at_nan(b: Builder, x: Instruction) -> Instruction:
    """Fails a Cholesky with NaN, as older versions of jaxlib do not. NaN reaches the last row."""
    factor, info = b.unpack(b.append(x.clone(x.operands)))
    n, rank = factor.dims[-1], factor.shape.rank
    last = b.reshape(b.slice(b.slice(factor, rank - 1, n - 1, n), rank - 2, n - 1, n), info.dims)
    is_missed = b.apply("and", b.compare(last, "NE", last), b.compare(info, "EQ", 0))
    return b.tuple([factor, b.select(is_missed, b.full(n, info.dtype), info)])


def expand_eigenvalues(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    """On a CPU, for a call whose eigenvectors are unused. Those must be LAPACK's, in any batch."""
    if not (named := routine_of(x)) or named[0] != "syevd" or not target.has_fast_threads:
        return None
    (a,), (*batch, m, n) = x.operands, x.operands[0].dims
    if math.prod(batch) < _FEWEST_FOR_JACOBI or not _is_small("syevd", 1, m, n, target):
        return None

    def by_jacobi(b: Builder, args: Instruction) -> Instruction:
        return b.tuple(b.unpack(_generated(b, x.clone(b.unpack(args)), target, *named))[1:])

    def by_lapack(b: Builder, args: Instruction) -> Instruction:
        return b.tuple(b.unpack(b.append(x.clone(b.unpack(args))))[1:])

    # Which eigenvalues a NaN spoils is also for LAPACK to say.
    operands, both = [b.apply("is-finite", a), b.full(True, PRED)], b.binary_function("and", PRED)
    is_finite = b.make("reduce", operands, called=[both], dimensions=tuple(range(a.shape.rank)))
    args = b.tuple([a])
    branches = [b.function("eigenvalues", [args.shape], each) for each in (by_jacobi, by_lapack)]
    chosen = b.make("conditional", [branch_number(b, is_finite), args, args], called=branches)
    return b.tuple([a, *b.unpack(chosen)])


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    if not (named := routine_of(x)) or (named[0] == "syevd" and target.has_fast_threads):
        return None
    routine, (*batch, m, n) = named[0], x.operands[0].dims
    if _is_small(routine, math.prod(batch), m, n, target):
        has_factor = routine == "trsm" and len(x.operands) > 2  # From older versions of JAX.
        return None if has_factor else _generated(b, x, target, *named)
    has_twin = target.has_fast_threads and _is_small(routine, _LONG_BATCH, m, n, target)
    return _failing_at_nan(b, x) if routine == "potrf" and has_twin else None
