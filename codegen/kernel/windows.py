"""Recognises a load that is a window on a matrix, which a tensor memory accelerator can do."""

from typing import NamedTuple

from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Load, Primitive, Within, stride, terms
from jax_kiln.hlo.scalar import Value

_ALIGNMENT = 16  # Bytes, of every row of the matrix and of the window.
_LARGEST_SIDE = 256
_NARROWEST = 32  # Bytes.
_LARGEST_INDEX = 1 << 31


class MatrixWindow(NamedTuple):
    """It reads zeros beyond the matrix's `height` and `width`. The matrix starts its buffer."""

    top: Value
    left: Value
    down: Value
    across: Value
    """The axis that runs along memory."""
    height: int
    width: int
    pitch: int
    """Elements from one row to the next."""


def _conjuncts(mask: Value | None) -> list[Value]:
    if isinstance(mask, Primitive) and mask.opcode == "and":
        return [each for arg in mask.args for each in _conjuncts(arg)]
    return [mask] if mask else []


def find_window(x: Value, first: Value, second: Value) -> MatrixWindow | None:
    """If `x` is a window over these two axes, and its mask hides only what is beyond the matrix."""
    if not isinstance(x, Load) or x.buffer < 0 or x.dtype.itemsize > 4:
        return None
    down, across = (first, second) if stride(x.offset, second) == 1 else (second, first)
    b, pitch, unit = builder_of(x), stride(x.offset, down) or 0, _ALIGNMENT // x.dtype.itemsize
    if stride(x.offset, across) != 1 or pitch <= 0 or pitch % unit:
        return None
    if any(n.bit_count() > 1 or n > _LARGEST_SIDE for n in (down.extent, across.extent)):
        return None
    coefficients, constant = terms(x.offset)
    whole = {y: c // pitch for y, c in coefficients.items() if not c % pitch}
    row = b.affine(whole, constant // pitch)
    column = x.offset - row * pitch
    sizes = {row: row.high + 1, column: column.high + 1}
    for test in _conjuncts(x.mask):
        if not isinstance(test, Within) or test.args[0] not in sizes:
            return None
        sizes[test.args[0]] = min(sizes[test.args[0]], test.size)
    steps, start = terms(column - across)
    is_aligned = not any(n % unit for n in (*steps.values(), start))
    is_inside = min(row.low, column.low) >= 0 and sizes[column] <= pitch
    is_wide = across.extent * x.dtype.itemsize >= _NARROWEST
    if not (is_aligned and is_inside and is_wide) or max(row.high, pitch) >= _LARGEST_INDEX:
        return None
    return MatrixWindow(row - down, column - across, down, across, sizes[row], sizes[column], pitch)
