"""On a GPU: which of a program's local buffers stay in registers, and the tiles that allow it.

A variable is a tile of up to two dimensions, which can only be loaded and stored whole and always
the same way round. A buffer that any nest uses otherwise is spilled to a workspace in memory.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Buffer, Nest
from jax_kiln.codegen.kernel.substitution import builder_of, substitute_nest
from jax_kiln.codegen.kernel.values import Fold, Reduce, mask_of, only, reachable, stride
from jax_kiln.codegen.loops.ir import Compute, LoopProgram, nests_of, tensor_size
from jax_kiln.codegen.schedule.products import Product, find_product
from jax_kiln.codegen.schedule.statements import Touch, loads, touches, whole_axes
from jax_kiln.codegen.target import TileTarget
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div, power_of_two_above

_LARGEST_TILE = 1 << 15  # Elements: 128 for each of 256 threads.
_ALIGNMENT = 16  # Elements, for the widest loads.

Dimensions = dict[Value, int]
"""For each axis, the dimension of the tile that it runs along."""
Layout = tuple[tuple[int, int], ...]
"""For each of a buffer's axes, outermost first: its extent and its dimension."""


class RegisterNest(NamedTuple):
    """A nest that is done all at once. The depth of its product, if it has one, is apart."""

    dimensions: Dimensions
    product: Product | None = None


def _dimensions(nest: Nest, order: tuple[int, int]) -> Dimensions | None:
    """The grid's axes take theirs in this order, and a reduction one that its result lacks."""
    own, dimensions = mask_of(nest.regions.axes), dict(zip(nest.grid, order, strict=False))
    for fold in only(Fold, nest.values):
        if not isinstance(fold, Reduce) or fold.is_ordered or len(fold.axes) > 1:
            return None
        taken = {dimensions[axis] for axis in nest.grid if axis.free & fold.free}
        chosen = dimensions.setdefault(fold.axes[0], order[order[1] not in taken])
        if chosen in taken or fold.free & own & ~mask_of(nest.grid):
            return None
    return dimensions


def _freedom(options: list[RegisterNest]) -> tuple[bool, bool, int]:
    tile = options[0] if options else RegisterNest({})
    return bool(options), not tile.product, -len(tile.dimensions)


class Registers:
    def __init__(self, program: LoopProgram, target: TileTarget) -> None:
        self.program, self.target = program, target
        self.nests = nests_of(program.body)
        self.has_products = any(map(find_product, self.nests))
        self.tiles: list[RegisterNest | None] = [None] * len(self.nests)
        """For each nest, in the program's order. Without one, it has loops."""
        self._layouts: dict[int, Layout | None] = {}
        """None for a buffer that is spilled."""
        options = [list(self._options(nest)) for nest in self.nests]
        # Those with the least choice go first, and the others fit in with them.
        for n in sorted(range(len(options)), key=lambda n: _freedom(options[n])):
            self._choose(n, options[n])
        self.starts: dict[int, int] = {}
        """For each buffer that is spilled, where it is in a task's share of its workspace."""
        sizes: dict[DType, int] = {}
        for number in sorted(n for n, layout in self._layouts.items() if layout is None):
            dtype, size = program.buffer(number)
            self.starts[number] = sizes.get(dtype, 0)
            sizes[dtype] = self.starts[number] + ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        self.spills = list(itertools.starmap(Buffer, sizes.items()))
        """A task's share of each workspace."""

    def block_size(self, axis: Value) -> int:
        return tensor_size(axis.extent) if self.has_products else power_of_two_above(axis.extent)

    def elements(self, tile: RegisterNest) -> int:
        sizes = [1, 1]
        for axis, dimension in tile.dimensions.items():
            sizes[dimension] = max(sizes[dimension], self.block_size(axis))
        return math.prod(sizes)

    def _product(self, nest: Nest, p: Product) -> Iterator[RegisterNest]:
        if len(only(Fold, nest.values)) > 1 or p.batch or not len(p.m) == len(p.n) == len(p.k) == 1:
            return
        m, n, k = (self.block_size(axis) for axis in (*p.m, *p.n, *p.k))
        fits = (m + n) * k * p.a.dtype.itemsize <= self.target.shared_bytes * 2 // 3
        if fits and p.a.dtype.is_float:
            for each in sorted((p, p.swapped()), key=lambda x: nest.grid.index(x.m[0])):
                yield RegisterNest({each.m[0]: 0, each.n[0]: 1}, each)

    def _options(self, nest: Nest) -> Iterator[RegisterNest]:
        """The ways in which it is one tile, with the one in which rows are rows first."""
        tiles: Iterator[RegisterNest] = iter(())
        if nest.serial or len(nest.grid) > 2 or any(len(x.values) > 1 for x in nest.stores):
            return tiles
        if product := find_product(nest):
            tiles = self._product(nest, product)
        else:
            widest = max(touches(Compute(nest)), key=lambda x: x.offset.high - x.offset.low).offset
            is_across = [stride(widest, x) == 1 for x in nest.grid] in ([True], [True, False])
            orders = [(0, 1), (1, 0)][:: -1 if is_across else 1]
            ways = (_dimensions(nest, order) for order in orders)
            tiles = (RegisterNest(each) for each in ways if each is not None)
        return (each for each in tiles if self.elements(each) <= _LARGEST_TILE)

    def _uses(self, nest: Nest, tile: RegisterNest | None) -> Iterator[tuple[int, Layout | None]]:
        """How the nest would hold each local buffer that it touches."""
        parts: list[tuple[list[Touch], Dimensions]] = []
        rest = nest
        if tile and (p := tile.product):
            (m,), (n,), (k,) = p.m, p.n, p.k
            for factor, down, across in ((p.a, m, k), (p.b, k, n)):
                parts.append((loads(reachable([factor])), {down: 0, across: 1}))
            rest = substitute_nest(nest, {p.result: builder_of(m).constant(0, p.result.dtype)})
        parts.append((touches(Compute(rest)), tile.dimensions if tile else {}))
        for each, dimensions in ((x, y) for own, y in parts for x in own if x.buffer < 0):
            axes = whole_axes(each, self.program.buffer(each.buffer).size, list(dimensions))
            if axes is None or (each.is_store and not tile and nest.grid):
                yield each.buffer, None
            else:
                yield each.buffer, tuple((axis.extent, dimensions[axis]) for axis in axes)

    def _choose(self, n: int, options: list[RegisterNest]) -> None:
        def spilled(tile: RegisterNest | None) -> int:
            uses = self._uses(self.nests[n], tile)
            return sum(
                self.program.buffer(x).size
                for x, y in uses
                if self._layouts.get(x, y) not in (y, None)
            )

        self.tiles[n] = min(options, key=spilled, default=None)
        for buffer, layout in self._uses(self.nests[n], self.tiles[n]):
            if self._layouts.setdefault(buffer, layout) != layout:
                self._layouts[buffer] = None
