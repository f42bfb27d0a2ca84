"""What a loop fetches for later, where the processor would not by itself."""

from collections.abc import Iterator, Mapping

from jax_kiln.codegen.cost.vectors import CACHE_LINE
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.regions import Regions
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Load, Reduce, only, reachable, stride
from jax_kiln.hlo.scalar import Value

_FEWEST_BYTES = 1 << 20  # A smaller array is in the second-level cache already.
_FARTHEST_FOLLOWED_STRIDE = 1024  # Bytes.
_LONGEST_ROW_BYTES = 64 << 10
_LARGEST_CHUNK_BYTES, _BYTES_ALONG = 384 << 10, 256
_FEWEST_STREAMED_BYTES, _BYTES_AHEAD = 8 << 20, 4096


def _large(loads: list[Load], sizes: Mapping[int, int]) -> Iterator[Load]:
    return (x for x in loads if not x.mask and sizes[x.buffer] * x.dtype.itemsize >= _FEWEST_BYTES)


def down_columns(
    regions: Regions, fold: Reduce, lanes: Value, width: int, sizes: Mapping[int, int]
) -> list[tuple[Load, int]]:
    """Loads, each with the distance to the same row of the next block of columns."""
    return [
        (x, width)
        for x in _large(regions.of_fold[fold].loads, sizes)
        if stride(x.offset, lanes) == 1
        and (stride(x.offset, fold.axes[-1]) or 0) * x.dtype.itemsize > _FARTHEST_FOLLOWED_STRIDE
    ]


def of_narrow_weights(
    regions: Regions, fold: Reduce, lanes: Value, width: int, sizes: Mapping[int, int]
) -> list[tuple[Load, int]]:
    """A vector times a matrix whose elements are widened takes so many instructions for each cache
    line that the processor has few lines on their way. Each load fetches a piece of the next chunk
    of rows, if two chunks fit in the cache, and else a little further along its row."""
    wanted, down = [], fold.axes[-1]
    for x in _large(regions.of_fold[fold].loads, sizes):
        if x.dtype.itemsize < 4 and stride(x.offset, lanes) == 1:
            chunk = (row := stride(x.offset, down) or 0) * down.extent
            fits = 0 < chunk * x.dtype.itemsize <= _LARGEST_CHUNK_BYTES
            if fits and row == lanes.extent:  # Memory is quickest when it is read in order.
                place = x.offset + lanes * (down.extent - 1) + down * (width - row)
                x = builder_of(x).node(Load, x.dtype, (place,), x.buffer, ())
            wanted.append((x, chunk if fits else _BYTES_ALONG // x.dtype.itemsize))
    return wanted


def along_rows(
    regions: Regions, fold: Reduce, outer: Value, sizes: Mapping[int, int]
) -> list[tuple[Load, int]]:
    """The second pass over a row leaves memory idle, so it fetches the next row.

    An only pass does too much for each cache line to have many on their way, so it looks ahead.
    """
    first, *later = (each for each in regions.of_fold if each.axes == fold.axes)
    if len(fold.axes) > 1:
        return []
    loads = [
        x
        for x in _large(regions.of_fold[first].loads, sizes)
        if stride(x.offset, fold.axes[0]) == 1
    ]
    if not later:
        once = (x for x in loads if not fold.free & ~x.free)
        streams = (x for x in once if sizes[x.buffer] * x.dtype.itemsize >= _FEWEST_STREAMED_BYTES)
        return [(x, _BYTES_AHEAD // x.dtype.itemsize) for x in streams]
    return [
        (x, step)
        for x in loads
        if later[0] is fold
        and 0 < (step := stride(x.offset, outer) or 0) * x.dtype.itemsize <= _LONGEST_ROW_BYTES
    ]


def at_cursors(nest: Nest) -> list[tuple[Store, int]]:
    """Stores at cursors that the nest itself advances, each with the distance to its next lines.

    There are too many such streams for the processor to follow, and each miss holds up all stores.
    """
    written = {store.buffer for store in nest.stores}
    return [
        (x, 2 * CACHE_LINE // x.values[0].dtype.itemsize)
        for x in (nest.stores if nest.serial else ())
        if any(load.buffer in written - {x.buffer} for load in only(Load, reachable([x.offset])))
    ]
