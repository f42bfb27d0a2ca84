"""Writes a packed product's loops.

A task owns one block of the result. For each block of the depth it packs its rows of `a`, then one
panel of `b` at a time, and multiplies them. Packing is an ordinary nest, so producers and a
convolution's patches are computed on the way; so is the epilogue.
"""

from typing import NamedTuple, TypeGuard

from jax_kiln.codegen.cost.vectors import CACHE_LINE, padded_row
from jax_kiln.codegen.families.cpu.packed_product.schedule import Packed, PackedSchedule, oriented
from jax_kiln.codegen.families.cpu.vector_loops import add_nest
from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.blocks import Blocks, cut, uniform_stride
from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.codegen.kernel.values import Cap, Load, only, reachable, stride, varying
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import BIAS, QUADS, Matmul
from jax_kiln.hlo.dtypes import PRED, DType
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div

_OWN_CACHE_BYTES = 400 << 10


class _Matrix(NamedTuple):
    """A block that is in memory, and the nest that fills or empties it if that is local."""

    element: Load
    transfer: Nest | None = None


def _is_in_memory(value: Value) -> TypeGuard[Load]:
    return isinstance(value, Load) and not value.mask


class _Loops:
    def __init__(self, packed: Packed, schedule: PackedSchedule, p: ProgramBuilder) -> None:
        self.p, self.target, self.schedule = p, packed.target, schedule
        product = self.product = oriented(packed.product, schedule.columns)
        b, last = builder_of(product.a), schedule.columns
        self.builder, self.dtype = b, product.a.dtype
        self.width = self.target.lanes_of(self.dtype) * schedule.vectors
        width = min(self.width, last.extent)
        panel, self.lane = b.new_axis(ceil_div(last.extent, width)), b.new_axis(width)
        column = b.cap(panel * width, last.extent - width) + self.lane
        self.m = cut(product.m, b, schedule.block_rows)
        self.panels = cut(varying((*product.n[:-1], panel)), b, schedule.block_panels)
        self.k = cut(product.k, b, schedule.block_depth)
        column, self.past_start = substitute(
            [column, column - panel * width], self.panels.positions
        )
        self.positions = self.m.positions | self.panels.positions | self.k.positions
        self.positions[last] = column

    def _load(self, dtype: DType, buffer: int, offset: Value) -> Load:
        return self.builder.node(Load, dtype, (offset,), buffer, ())

    def _local(self, dtype: DType, size: int, offset: Value) -> Load:
        return self._load(dtype, self.p.local(dtype, size), offset)

    def _packed(self, value: Value, grid: Index, offset: Value) -> _Matrix:
        element = self._local(self.dtype, offset.high + 1 + self.width, offset)
        filling = Nest(grid, [Store(element.buffer, offset, (value,))])
        return _Matrix(element, simplify_axes(filling))

    def _packed_rows(self, value: Value, down: Blocks, across: Blocks) -> _Matrix:
        offset = down.flat() * padded_row(across.size, self.dtype.itemsize) + across.flat()
        return self._packed(value, down.inner + across.inner, offset)

    def _left(self, a: Value) -> _Matrix:
        m, k, size = self.m, self.k, self.dtype.itemsize
        if _is_in_memory(a):
            across, down = uniform_stride(a.offset, k.inner), uniform_stride(a.offset, m.inner)
            if across is not None and down is not None:
                is_cache_friendly = abs(across) * size <= CACHE_LINE and (down * size) % 4096 != 0
                if is_cache_friendly or self.panels.size <= 2:
                    return _Matrix(a)
        offsets = [load.offset for load in only(Load, reachable([a]))]
        if m.inner and any(stride(offset, m.inner[-1]) == 1 for offset in offsets):
            if not any(stride(offset, k.inner[-1]) == 1 for offset in offsets):
                return self._packed_rows(a, k, m)
        return self._packed_rows(a, m, k)

    def _has_whole_vectors(self, b: Load) -> bool:
        """Whether a panel's whole width is inside its buffer. Sums past its end are not used."""
        spare = self.width - self.lane.extent
        return not spare or b.offset.high + spare < self.p.program.buffer(b.buffer).size

    def _right(self, b: Value) -> _Matrix:
        k, lane = self.k, self.lane
        if _is_in_memory(b) and stride(b.offset, lane) == 1 and self._has_whole_vectors(b):
            down = uniform_stride(b.offset, k.inner)
            lines = self.width * self.dtype.itemsize // CACHE_LINE  # Longer runs reread better.
            has_few_rows = self.m.size <= (1 + 2 * max(lines, 1)) * self.schedule.rows
            if down is not None and (has_few_rows or 0 <= down <= 2 * self.width):
                return _Matrix(b)
        return self._packed(b, (*k.inner, lane), k.flat() * self.width + lane)

    def _in_output(self, is_added_to: bool) -> _Matrix | None:
        """The output itself, if it is laid out for that and no element would be added to twice."""
        store = self.product.nest.stores[0]
        (offset,) = substitute([store.offset], self.positions)
        overlaps = only(Cap, reachable([offset]))
        is_regular = stride(offset, self.lane) == 1 and self.lane.extent == self.width
        if is_regular and uniform_stride(offset, self.m.inner) is not None:
            if not (overlaps and (self.k.outer or is_added_to)):
                return _Matrix(self._load(self.product.result.dtype, store.buffer, offset))
        return None

    def _with_epilogue(self) -> _Matrix:
        nest, m, panels = self.product.nest, self.m, self.panels
        row = padded_row(panels.size * self.width, self.dtype.itemsize)
        offset = m.flat() * row + panels.flat() * self.width + self.lane
        total = self._local(self.product.result.dtype, m.size * row, offset)
        stores = substitute_nest(nest, self.positions | {self.product.result: total}).stores
        if nest.may_be_in_place:
            stores = [each._replace(mask=self._first_visit()) for each in stores]
        return _Matrix(total, simplify_axes(Nest((*m.inner, *panels.inner, self.lane), stores)))

    def _first_visit(self) -> Value | None:
        """Where blocks and panels overlap, only one may update an element in place."""
        b = self.builder
        rows, panels = (b.within(x.flat() - x.overlap, x.size) for x in (self.m, self.panels))
        mask = rows & panels & b.within(self.past_start, self.lane.extent)
        return mask if mask.free else None

    def _result(self) -> tuple[_Matrix, bool]:
        """Where the sums go, and whether they are added to what is there from the start."""
        (store, *others), result = self.product.nest.stores, self.product.result
        is_added_to = store.values == (
            self._load(result.dtype, store.buffer, store.offset) + result,
        )
        if not others and (is_added_to or store.values == (result,)):
            if output := self._in_output(is_added_to):
                return output, is_added_to
        return self._with_epilogue(), False

    def _worth_prefetching(self, b: Value) -> bool:
        """Its rows lie far apart, so the processor would not fetch the next panel by itself."""
        if not _is_in_memory(b):
            return False
        is_cached = (b.offset.high - b.offset.low) * self.dtype.itemsize < _OWN_CACHE_BYTES
        down = uniform_stride(b.offset, self.k.inner) or 0
        return stride(b.offset, self.lane) == 1 and abs(down) > 2 * self.width and not is_cached

    def _next_panel(self, b: Value) -> Load:
        """After the task's last one comes its first, in the next block of the depth."""
        assert isinstance(b, Load)
        count, down = self.panels.size, uniform_stride(b.offset, self.k.inner) or 0
        wraps = (self.panels.flat() + 1) // count
        onward = wraps * (self.k.size * down - count * self.width) + self.width
        return self._load(b.dtype, b.buffer, b.offset + onward)

    def _transfer(self, matrix: _Matrix) -> None:
        if matrix.transfer:
            add_nest(self.p, matrix.transfer, self.target)

    def write(self) -> None:
        p, s, k, builder = self.p, self.schedule, self.k, self.builder
        left, right = substitute([self.product.a, self.product.b], self.positions)
        left = left ^ BIAS if self.product.precision == QUADS else left
        a, b, (c, is_added_to) = self._left(left), self._right(right), self._result()
        is_first = builder.within(sum(k.outer, builder.index(0)), 1)
        multiply = Matmul(
            c.element,
            a.element,
            b.element,
            self.m.inner,
            self.lane,
            k.inner,
            builder.constant(True, PRED) if is_added_to else ~is_first,
            k.overlap,
            self.product.precision,
            s.rows,
            s.vectors,
            self._next_panel(right) if self._worth_prefetching(right) else None,
        )
        blocks = (*self.product.batch, *self.m.outer, *self.panels.outer)
        with p.parallel(blocks) if s.is_parallel else p.loops(blocks):
            with p.loops(k.outer):
                self._transfer(a)
                with p.loops(self.panels.inner):
                    self._transfer(b)
                    p.add(multiply)
            self._transfer(c)


def build(packed: Packed, schedule: PackedSchedule, p: ProgramBuilder) -> None:
    _Loops(packed, schedule, p).write()
