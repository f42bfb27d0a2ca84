"""Constant arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_kiln.hlo import dtypes
from jax_kiln.hlo.shape import Shape, picked, placed
from jax_kiln.support.errors import InvalidArgument, Unimplemented

Array = NDArray[Any]

_HASHED_BYTES = 256
MOST_NUMPY_DIMENSIONS = 64
DATA_BYTES = 1 << 10
"""A constant above this size is the user's data, which is never written to the store."""
LARGE_BYTES = 1 << 20
"""A constant above this size is never copied again: programs read it where its literal has it."""
_CACHE_LINE = 64


def aligned_copy(data: Array) -> Array:
    """Of bytes."""
    room = np.empty(len(data) + _CACHE_LINE, np.uint8)
    copy = room[-room.ctypes.data % _CACHE_LINE :][: len(data)]
    copy[:] = data
    return copy


def check_rank(shape: Shape) -> None:
    if shape.rank > MOST_NUMPY_DIMENSIONS:
        raise Unimplemented(
            f"An array with {shape.rank} dimensions cannot be read, written or evaluated: "
            f"NumPy holds at most {MOST_NUMPY_DIMENSIONS}."
        )


def check_shapes(taker: str, arrays: Sequence[Array], shapes: Sequence[Shape]) -> None:
    if [(x.dtype, x.shape) for x in arrays] != [(x.dtype.numpy, x.dims) for x in shapes]:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
        wanted = ", ".join(map(str, shapes))
        raise InvalidArgument(f"The {taker} takes ({wanted}), but got ({given}).")


def from_physical(flat: Array, shape: Shape) -> Array:
    """The array whose elements lie in `flat` as the layout of `shape` has them."""
    check_rank(shape)
    major_to_minor = shape.minor_to_major[::-1]
    physical = flat.reshape(picked(shape.dims, major_to_minor))
    return physical.transpose(placed(range(shape.rank), major_to_minor))


class Literal:
    """An array that compares by its bits, so that 0.0 and -0.0 differ and NaN equals itself."""

    def __init__(self, array: Array) -> None:
        self.array = np.asarray(array, order="C")
        self.shape = Shape(dtypes.BY_NUMPY[self.array.dtype], self.array.shape)
        self.bytes = self.array.reshape(-1).view(np.uint8)
        self._hash = hash((self.shape, self.bytes[:_HASHED_BYTES].tobytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Literal, (self.array,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Literal):
            return False
        return self.shape == other.shape and self.bytes.data == other.bytes.data

    def __repr__(self) -> str:
        return f"Literal({self.array!r})"

    @property
    def is_splat(self) -> bool:
        data, step = self.bytes.data, self.array.itemsize
        if len(data) == 0 or data[:step] != data[-step:]:
            return False
        earlier, later = self.bytes[:-step], self.bytes[step:]
        blocks = (slice(n, n + LARGE_BYTES) for n in range(0, len(later), LARGE_BYTES))
        return all(np.array_equal(earlier[each], later[each]) for each in blocks)
