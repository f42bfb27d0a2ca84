"""JAX's call for a matrix in compressed sparse rows times a dense one, as a grid over the rows."""

from collections.abc import Sequence
from typing import Any

from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import PRED, S32
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.shape import Shape
from jax_kiln.support.integers import ceil_div

TARGET = "cpu_csr_sparse_dense_ffi"
_WIDEST_TILE_BYTES = 512  # The sums of so many columns stay in registers.


def _element(b: Builder, vector: Instruction, place: Instruction) -> Instruction:
    attrs: dict[str, Any] = {"window": vector.dims, "dimensions": (-1,), "strides": (1,)}
    return b.make("load", [vector, b.full(0, S32), place], sizes=(), **attrs)


def _integer(b: Builder, vector: Instruction, place: Instruction) -> Instruction:
    """A wider one that is out of range stays so."""
    number = _element(b, vector, place)
    if number.dtype is not S32:
        number = b.apply("clamp", -1, number, S32.highest)
    return b.convert(number, S32)


def _program(b: Builder, width: int, *parameters: Instruction) -> Instruction:
    """Sums some columns of one row. A column number that is out of range is JAX's padding."""
    row, tile, result, *inputs = parameters
    values, starts, _, _ = inputs
    left = b.apply("multiply", tile, width)
    part: dict[str, Any] = {"window": (1, width), "dimensions": (-1, 0), "strides": (1, 1)}

    def is_in_row(
        b: Builder, entry: Instruction, _: Instruction, *fixed: Instruction
    ) -> Instruction:
        return b.compare(entry, "LT", fixed[0])

    def add(
        b: Builder, entry: Instruction, total: Instruction, *fixed: Instruction
    ) -> Sequence[Instruction]:
        _, left, values, _, columns, dense = fixed
        corner = [_integer(b, columns, entry), left, *[b.full(0, S32)] * 2]
        factors = (
            _element(b, values, entry),
            b.make("load", [dense, *corner], sizes=(width,), **part),
        )
        return [
            b.apply("add", entry, 1),
            b.apply("add", total, b.apply("multiply", *factors)),
            *fixed,
        ]

    first = b.apply("maximum", _integer(b, starts, row), 0)
    end = b.apply("minimum", _integer(b, starts, b.apply("add", row, 1)), values.dims[0])
    state = [first, b.full(0, result.dtype, (width,)), end, left, *inputs]
    total = b.loop(state, is_in_row, add)[1]
    stored = [result, total, b.full(True, PRED, (width,)), row, left, *[b.full(0, S32)] * 2]
    b.make("store", stored, has_side_effect=True, **part)
    return b.tuple([])


def expand(b: Builder, x: Instruction) -> Instruction | None:
    """Its operands are the values, each row's start, the column numbers and the dense matrix."""
    if len(x.operands) != 4 or not all(0 < y.shape.size < S32.highest for y in (x, *x.operands)):
        return None
    if any(x["operand_layouts"]) or any(x["result_layouts"]):
        return None
    *sparse, dense = x.operands
    rows, columns = x.dims[0], x.shape.size // x.dims[0]
    tiles = ceil_div(columns * x.dtype.itemsize, _WIDEST_TILE_BYTES)
    operands = [*sparse, b.reshape(dense, (dense.dims[0], columns))]
    shapes = [Shape(S32), Shape(S32), Shape(x.dtype, (rows, columns)), *(y.shape for y in operands)]
    width = ceil_div(columns, tiles)
    body = b.function("sparse_row", shapes, lambda b, *given: _program(b, width, *given))
    attrs: dict[str, Any] = {"outputs": 1, "updated": 0, "independent": (), "name": "sparse_dot"}
    grid = b.make("grid", operands, called=[body], sizes=(rows, tiles), **attrs)
    return b.reshape(b.element(grid, 0), x.dims)
