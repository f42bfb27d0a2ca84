"""A ref as a kernel sees it: part of a block of an array. Indexing one gives another."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.state import indexing, types

from jax_kiln.pallas.primitives import load_p, store_p

_LARGEST_INDEX = np.iinfo(np.int32).max


class Unsupported(Exception):
    """Names what kiln cannot compile. Whoever knows the user's line adds that."""


def as_index(x: Any) -> Any:
    """As s32. A wider one that is out of range stays so."""
    if not isinstance(x, jax.core.Tracer):
        wide = np.asarray(x, np.int64)
        return np.clip(wide, -1 - _LARGEST_INDEX, _LARGEST_INDEX).astype(np.int32)
    if x.dtype.itemsize > 4:
        lowest = -_LARGEST_INDEX if jnp.issubdtype(x.dtype, jnp.signedinteger) else 0
        x = jnp.clip(x, lowest, _LARGEST_INDEX)
    return lax.convert_element_type(x, np.int32)


class Walk(NamedTuple):
    """How a view moves along one dimension of its block."""

    start: Any
    """A scalar, or an array of the view's shape."""
    dimension: int = -1
    """The view's dimension whose steps add to that, if any."""
    stride: int = 1

    def positions(self, shape: tuple[int, ...]) -> Any:
        start = jnp.broadcast_to(self.start, shape)
        if self.dimension < 0:
            return start
        return start + lax.broadcasted_iota(np.int32, shape, self.dimension) * self.stride


def _walks_of(indexer: Any) -> list[Walk]:
    """NumPy's rules: arrays of indices share their dimensions, which go first if they are apart."""
    if indexer.is_dynamic_size:
        raise Unsupported("a slice whose size is not a constant")
    shape, rank = indexer.get_indexer_shape(), len(indexer.int_indexer_shape)
    picking = [n for n, x in enumerate(indexer.indices) if not isinstance(x, indexing.Slice)]
    first = picking[0] if picking and picking[-1] - picking[0] < len(picking) else 0
    sliced = (dim for dim in range(len(shape)) if not first <= dim < first + rank)
    walks = []
    for index, size in zip(indexer.indices, indexer.shape, strict=True):
        if isinstance(index, indexing.Slice):
            walks.append(Walk(as_index(index.start), next(sliced), index.stride))
            continue
        index = as_index(index.load() if isinstance(index, View) else index)
        where = jnp.where if isinstance(index, jax.core.Tracer) else np.where
        index = where(index < 0, index + size, index)
        if index.shape:
            index = lax.broadcast_in_dim(index, shape, range(first, first + rank))
        walks.append(Walk(index))
    return walks


@dataclasses.dataclass(frozen=True)
class View:
    array: Any
    origins: Sequence[Any]
    window: tuple[int, ...]
    """The block: where it begins in the array, and its size."""
    walks: Sequence[Walk]
    shape: tuple[int, ...]
    dtype: Any
    is_written: bool

    @classmethod
    def of_block(
        cls, array: Any, origins: Sequence[Any], sizes: Sequence[int | None], is_written: bool
    ) -> Self:
        """A size of None is a dimension of 1 that the view does not have."""
        shape = tuple(size for size in sizes if size is not None)
        dims, zero = iter(range(len(shape))), np.int32(0)
        walks = [Walk(zero, -1 if size is None else next(dims)) for size in sizes]
        window = tuple(1 if size is None else size for size in sizes)
        return cls(array, origins, window, walks, shape, array.dtype, is_written)

    @classmethod
    def of_whole(cls, array: Any, is_written: bool) -> Self:
        return cls.of_block(array, [np.int32(0)] * array.ndim, array.shape, is_written)

    def _moved(self, inner: Sequence[Walk], shape: tuple[int, ...]) -> Self:
        """The view that takes the `inner` walks through this one's dimensions."""
        walks = []
        for start, dimension, stride in self.walks:
            if jnp.ndim(start):
                start = jnp.asarray(start)[tuple(each.positions(shape) for each in inner)]
            step = inner[dimension] if dimension >= 0 else Walk(np.int32(0))
            walks.append(Walk(start + step.start * stride, step.dimension, step.stride * stride))
        return dataclasses.replace(self, walks=walks, shape=shape)

    def transformed(self, transforms: Sequence[Any]) -> Self:
        view = self
        for each in transforms:
            view = view._transformed(each)
        return view

    def _transformed(self, transform: Any) -> Self:
        match transform:
            case indexing.NDIndexer():
                return self._moved(_walks_of(transform), transform.get_indexer_shape())
            case types.TransposeTransform(permutation=order):
                walks = [Walk(np.int32(0), order.index(dim)) for dim in range(len(order))]
                return self._moved(walks, tuple(self.shape[dim] for dim in order))
            case types.ReshapeTransform(shape=shape):
                walks = [Walk(each.positions(self.shape).reshape(shape)) for each in self.walks]
                return dataclasses.replace(self, walks=walks, shape=shape)
            case types.BitcastTransform(dtype=dtype):
                if jax.dtypes.itemsize_bits(dtype) == jax.dtypes.itemsize_bits(self.dtype):
                    return dataclasses.replace(self, dtype=dtype)
                raise Unsupported("a ref that is bitcast to a type of another size")
        raise Unsupported(f"a ref with a {type(transform).__name__}")

    def _access(self, primitive: Any, *elements: Any, **attrs: Any) -> Any:
        return primitive.bind(
            self.array,
            *elements,
            *self.origins,
            *(each.start for each in self.walks),
            window=self.window,
            dimensions=tuple(each.dimension for each in self.walks),
            strides=tuple(each.stride for each in self.walks),
            **attrs,
        )

    def _is_empty(self) -> bool:
        return 0 in (*self.shape, *self.window, *self.array.shape)

    def load(self) -> Any:
        if self._is_empty():
            return jnp.zeros(self.shape, self.dtype)
        loaded = self._access(load_p, sizes=self.shape, is_ordered=self.is_written)
        return _as_bits_of(loaded, self.dtype)

    def store(self, value: Any, mask: Any = None, combiner: str | None = None) -> None:
        """The `combiner` is an opcode, which is applied to the old element and the new."""
        if combiner and self.dtype != self.array.dtype:
            raise Unsupported("updating a ref that is bitcast")
        if not self._is_empty():
            value = _as_bits_of(jnp.asarray(value, self.dtype), self.array.dtype)
            elements = (jnp.broadcast_to(x, self.shape) for x in (value, mask is None or mask))
            self._access(store_p, *elements, combiner=combiner)


def _as_bits_of(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)
