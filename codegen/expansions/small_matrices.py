"""LAPACK's calls on small real matrices, written out so that vectors run across the batch.

They give what LAPACK does for a matrix that is singular or not positive definite.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence

from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Shape, tuple_shape

Matrix = list[list[Instruction]]
Routine = Callable[..., Sequence[Sequence[Instruction]]]
"""From a builder and each operand's elements, to each result's."""

_TARGET = re.compile(r"lapack_[sd](potrf|getrf|trsm)_ffi")
_FLAG = re.compile(r"(\w+) = (\d+) : ui8")
_LONG_BATCH = 32
_MOST_STEPS_ALONE, _MOST_STEPS = 100, 800  # Each takes about 0.1 ms to compile.
_FEWEST_LANES = 8
_MOST_IN_A_THREAD = 100


def _matrix(elements: Sequence[Instruction], columns: int, is_transposed: bool = False) -> Matrix:
    rows = [list(elements[n : n + columns]) for n in range(0, len(elements), columns)]
    return list(map(list, zip(*rows, strict=True))) if is_transposed else rows


def _flat(a: Matrix) -> list[Instruction]:
    return [x for row in a for x in row]


def _less(b: Builder, total: Instruction, x: Instruction, y: Instruction) -> Instruction:
    return b.apply("subtract", total, b.apply("multiply", x, y))


def _first_failure(b: Builder, failures: Sequence[Instruction]) -> Instruction:
    """LAPACK's `info`, which counts from 1."""
    info = b.full(0, S32)
    for number, has_failed in reversed(list(enumerate(failures, start=1))):
        info = b.select(has_failed, number, info)
    return info


def _cholesky(n: int, is_upper: bool, b: Builder, elements: Sequence[Instruction]) -> Matrix:
    a, failures = _matrix(elements, n, is_upper), []
    for j in range(n):
        for i in range(j, n):
            for k in range(j):
                a[i][j] = _less(b, a[i][j], a[i][k], a[j][k])
        failures.append(b.compare(a[j][j], "LE", 0))
        a[j][j] = b.apply("sqrt", a[j][j])
        for row in a[j + 1 :]:
            row[j] = b.apply("divide", row[j], a[j][j])
    return [_flat(_matrix(_flat(a), n, is_upper)), [_first_failure(b, failures)]]


def _lu(columns: int, b: Builder, elements: Sequence[Instruction]) -> Matrix:
    a, pivots, failures = _matrix(elements, columns), [], []
    for j in range(min(len(a), columns)):
        largest, pivot, old = b.apply("abs", a[j][j]), b.full(j + 1, S32), a[j]
        for i in range(j + 1, len(a)):
            is_larger = b.compare(size := b.apply("abs", a[i][j]), "GT", largest)
            largest, pivot = b.select(is_larger, size, largest), b.select(is_larger, i + 1, pivot)
        for i in range(j + 1, len(a)):
            choose = functools.partial(b.select, b.compare(pivot, "EQ", i + 1))
            a[j], a[i] = list(map(choose, a[i], a[j])), list(map(choose, old, a[i]))
        pivots.append(pivot)
        failures.append(b.compare(largest, "EQ", 0))
        divisor = b.select(failures[-1], 1, a[j][j])
        for row in a[j + 1 :]:
            row[j] = b.apply("divide", row[j], divisor)
            for k in range(j + 1, columns):
                row[k] = _less(b, row[k], row[j], a[j][k])
    return [_flat(a), pivots, [_first_failure(b, failures)]]


def _substitute(
    flags: dict[str, str], b: Builder, elements: Sequence[Instruction], rhs: Sequence[Instruction]
) -> Matrix:
    is_flipped = (flags["trans_x"] != "N") == (flags["side"] == "L")
    a, x = _matrix(elements, len(rhs), is_flipped), list(rhs)
    order = range(len(x))[:: 1 if (flags["uplo"] == "L") != is_flipped else -1]
    for done, i in enumerate(order):
        for k in order[:done]:
            x[i] = _less(b, x[i], a[i][k], x[k])
        x[i] = x[i] if flags["diag"] == "U" else b.apply("divide", x[i], a[i][i])
    return [x]


def _batch_last(b: Builder, x: Instruction, count: int) -> Instruction:
    """As [elements of a matrix, batch], and stored that way if vectors will read it."""
    turned = b.transpose(b.reshape(x, (count, x.shape.size // count)), (1, 0))
    return turned if count < _FEWEST_LANES else b.barrier(turned)


def _mapped(b: Builder, routine: Routine, operands: Sequence[Instruction]) -> list[Instruction]:
    inner = Builder(b.source)
    args = [[inner.parameter(Shape(x.dtype)) for _ in range(x.dims[0])] for x in operands]
    results = routine(inner, *args)
    called = [inner.finish("small_matrix", inner.tuple([x for each in results for x in each]))]
    shapes = (Shape(each[0].dtype, (len(each),)) for each in results)
    return b.unpack(b.make("map-columns", operands, tuple_shape(shapes), called))


def _solved(b: Builder, x: Instruction, flags: dict[str, str], count: int) -> Instruction:
    """Each right-hand side is a problem of its own."""
    a, rhs = (_batch_last(b, each, count) for each in x.operands)
    order = (0, 1, 2) if flags["side"] == "L" else (1, 0, 2)
    rhs = b.transpose(b.reshape(rhs, (*x.dims[-2:], count)), order)
    a = b.broadcast(a, (a.dims[0], *rhs.dims[1:]), (0, 2))
    (result,) = _mapped(b, functools.partial(_substitute, flags), [a, rhs])
    return b.reshape(b.transpose(b.transpose(result, order), (2, 0, 1)), x.dims)


def routine_of(x: Instruction) -> tuple[str, dict[str, str]] | None:
    """Its name and its flags, for a call of one that kiln knows."""
    if not (named := _TARGET.fullmatch(x["target"])) or not x.operands:
        return None
    if not all(y.shape.size and len(y.dims) >= 2 for y in x.operands):
        return None
    return named[1], {name: chr(int(code)) for name, code in _FLAG.findall(x["config"])}


def expand(b: Builder, x: Instruction, target: Target) -> Instruction | None:
    if not (named := routine_of(x)):
        return None
    routine, flags = named
    *batch, m, n = x.operands[0].dims
    count = math.prod(batch)
    steps = {"potrf": n**3 / 6 + n * n, "getrf": 4 / 3 * m * n * min(m, n), "trsm": 2 * n * n}
    # A GPU's thread has too few registers for more, and there a whole block can take a matrix.
    is_long = count >= _LONG_BATCH and (target.has_fast_threads or m * n <= _MOST_IN_A_THREAD)
    if steps[routine] > (_MOST_STEPS if is_long else _MOST_STEPS_ALONE):
        return None
    if routine == "trsm":  # Older versions of JAX pass a factor too.
        return _solved(b, x, flags, count) if len(x.operands) == 2 else None
    factorise = (
        functools.partial(_cholesky, n, flags["uplo"] == "U")
        if routine == "potrf"
        else functools.partial(_lu, n)
    )
    results = _mapped(b, factorise, [_batch_last(b, x.operands[0], count)])
    pairs = zip(results, x.shape.leaves(), strict=True)
    return b.tuple([b.reshape(b.transpose(y, (1, 0)), shape.dims) for y, shape in pairs])
