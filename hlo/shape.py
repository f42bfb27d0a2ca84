"""Shapes: an element type, dimensions and a layout, or a tuple of shapes."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from jax_kiln.hlo.dtypes import TOKEN, TUPLE, DType

Dims = tuple[int, ...]
Item = TypeVar("Item")


def with_size(dims: Sequence[int], dim: int, size: int) -> Dims:
    return (*dims[:dim], size, *dims[dim + 1 :])


def picked(items: Sequence[Item], order: Iterable[int]) -> tuple[Item, ...]:
    return tuple([items[dim] for dim in order])


def placed(items: Sequence[Item], order: Sequence[int]) -> tuple[Item, ...]:
    """Undoes `picked`, where `order` is a permutation."""
    return tuple([items[order.index(dim)] for dim in range(len(order))])


class Shape(NamedTuple):
    dtype: DType
    dims: Dims = ()
    layout: Dims | None = None
    """Dimension numbers from minor to major. Row-major is always None, so shapes compare well."""
    elements: tuple["Shape", ...] = ()

    @property
    def is_tuple(self) -> bool:
        return self.dtype is TUPLE

    @property
    def is_array(self) -> bool:
        return self.dtype is not TUPLE and self.dtype is not TOKEN

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        if self.dtype is TUPLE:
            return sum([element.nbytes for element in self.elements])
        return math.prod(self.dims) * self.dtype.itemsize

    @property
    def minor_to_major(self) -> Dims:
        return self.layout or tuple(reversed(range(self.rank)))

    @property
    def strides(self) -> Dims:
        """The distance in elements between neighbours along each dimension."""
        return _strides(self)

    def leaves(self) -> list["Shape"]:
        """The arrays and tokens in this shape, depth first."""
        if self.dtype is not TUPLE:
            return [self]
        return [leaf for element in self.elements for leaf in element.leaves()]

    def with_leaves(self, leaves: Iterable["Shape"]) -> "Shape":
        remaining = iter(leaves)
        if not self.is_tuple:
            return next(remaining)
        return tuple_shape(element.with_leaves(remaining) for element in self.elements)

    def with_layout(self, minor_to_major: Sequence[int] | None) -> "Shape":
        layout = tuple(minor_to_major or ())
        is_row_major = list(layout) == sorted(layout, reverse=True)
        return Shape(self.dtype, self.dims, None if is_row_major else layout)

    def without_layout(self) -> "Shape":
        if self.is_tuple:
            return tuple_shape(element.without_layout() for element in self.elements)
        return Shape(self.dtype, self.dims) if self.layout else self

    def __str__(self) -> str:
        if self.is_tuple:
            return f"({', '.join(map(str, self.elements))})"
        layout = f"{{{','.join(map(str, self.layout))}}}" if self.layout else ""
        return f"{self.dtype}[{','.join(map(str, self.dims))}]{layout}"


@functools.lru_cache(4096)
def _strides(shape: Shape) -> Dims:
    strides, stride = [0] * shape.rank, 1
    for dim in shape.minor_to_major:
        strides[dim] = stride
        stride *= shape.dims[dim]
    return tuple(strides)


def tuple_shape(elements: Iterable[Shape]) -> Shape:
    return Shape(TUPLE, elements=tuple(elements))


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    """The shape of an op that has several results only when it has several inputs."""
    return shapes[0] if len(shapes) == 1 else tuple_shape(shapes)
