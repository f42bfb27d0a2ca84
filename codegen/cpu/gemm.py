"""Emits a tiled matrix product, which also serves convolutions.

A task owns one block of the result. For each block of the depth it packs its rows of `a`, then one
panel of `b` at a time, and runs the microkernel. Packing is an ordinary nest, so producers and a
convolution's patches are computed on the way; so is the epilogue.
"""

import contextlib
from typing import NamedTuple

from jax_kiln.codegen.cpu.gemm_schedule import Blocks, GemmSchedule, schedule_gemm
from jax_kiln.codegen.cpu.llvm import scalar_type
from jax_kiln.codegen.cpu.microkernel import Ahead, Microkernel, Strides
from jax_kiln.codegen.cpu.nests import NestEmitter
from jax_kiln.codegen.cpu.scratch import Scratch
from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.ir import (
    Access,
    Nest,
    Store,
    reachable,
    reads_what_it_writes,
    stride,
    volume,
)
from jax_kiln.codegen.kernel.products import Product
from jax_kiln.codegen.kernel.substitution import builder_of, substitute, substitute_nest
from jax_kiln.hlo.scalar import Index, Value
from jax_kiln.support.integers import ceil_div

_OWN_CACHE_BYTES = 400 << 10


class _Matrix(NamedTuple):
    """Where the microkernel finds a block: in a kernel's buffer, or in scratch memory."""

    buffer: int
    offset: Value
    """Of an element, in terms of the block's own axes and those outside it."""
    filling: Nest | None = None


def padded_row(length: int, itemsize: int) -> int:
    """An odd number of cache lines, so that rows fall into different cache sets."""
    line = 64 // itemsize
    return (ceil_div(length, line) | 1) * line


class _Gemm:
    def __init__(self, e: NestEmitter, nest: Nest, s: GemmSchedule, scratch: Scratch) -> None:
        self.e, self.s, self.scratch = e, s, scratch
        self.builder, self.dtype = builder_of(s.lane), s.product.a.dtype
        self.width = s.lanes * s.vectors
        (column,) = substitute([s.column], s.panels.positions)
        self.positions = s.m.positions | s.panels.positions | s.k.positions
        self.positions[s.product.n[-1]] = column
        a, b = substitute([s.product.a, s.product.b], self.positions)
        self.unpacked_b = b
        self.a, self.b, self.c = self._left(a), self._right(b), self._result(nest)

    def _packed(self, value: Value, grid: Index, offset: Value) -> _Matrix:
        buffer = self.scratch.buffer((offset.high + 1 + self.width) * self.dtype.itemsize)
        return _Matrix(buffer, offset, simplify_axes(Nest(grid, [Store(buffer, offset, (value,))])))

    def _packed_rows(self, value: Value, down: Blocks, across: Blocks) -> _Matrix:
        offset = down.flat() * padded_row(across.size, self.dtype.itemsize) + across.flat()
        return self._packed(value, down.inner + across.inner, offset)

    @staticmethod
    def _is_in_memory(value: Value) -> bool:
        return value.op == "load" and len(value.args) == 1

    def _left(self, a: Value) -> _Matrix:
        s, size = self.s, self.dtype.itemsize
        if self._is_in_memory(a):
            across, down = s.k.uniform_stride(a.args[0]), s.m.uniform_stride(a.args[0])
            if across is not None and down is not None:
                is_cache_friendly = abs(across) * size <= 64 and (down * size) % 4096 != 0
                if is_cache_friendly or s.panels.size <= 2:
                    return _Matrix(a.attr.buffer, a.args[0])
        loads = [x.args[0] for x in reachable([a]) if x.op == "load"]
        if s.m.inner and any(stride(offset, s.m.inner[-1]) == 1 for offset in loads):
            if not any(stride(offset, s.k.inner[-1]) == 1 for offset in loads):
                return self._packed_rows(a, s.k, s.m)
        return self._packed_rows(a, s.m, s.k)

    def _right(self, b: Value) -> _Matrix:
        s = self.s
        if self._is_in_memory(b) and s.lane.extent == self.width and stride(b.args[0], s.lane) == 1:
            down = s.k.uniform_stride(b.args[0])
            if down is not None and (s.m.size <= 3 * s.rows or 0 <= down <= 2 * self.width):
                return _Matrix(b.attr.buffer, b.args[0])
        return self._packed(b, (*s.k.inner, s.lane), s.k.flat() * self.width + s.lane)

    def _result(self, nest: Nest) -> _Matrix:
        """The output itself, if there is no epilogue and no element would be added to twice."""
        s, (store, *others) = self.s, nest.stores
        if not others and store.values == (s.product.result,) and s.lane.extent == self.width:
            (offset,) = substitute([store.offset], self.positions)
            overlaps = any(x.op == "cap" for x in reachable([offset]))
            is_regular = stride(offset, s.lane) == 1 and s.m.uniform_stride(offset) is not None
            if is_regular and not (overlaps and s.k.outer):
                return _Matrix(store.buffer, offset)
        row = padded_row(s.panels.size * self.width, self.dtype.itemsize)
        offset = s.m.flat() * row + s.panels.flat() * self.width + s.lane
        buffer = self.scratch.buffer(s.m.size * row * self.dtype.itemsize)
        total = self.builder.load(Access(buffer), self.dtype, offset)
        stores = substitute_nest(nest, self.positions | {s.product.result: total}).stores
        if reads_what_it_writes(nest, nest.values()):
            stores = [each._replace(mask=self._first_visit()) for each in stores]
        epilogue = Nest((*s.m.inner, *s.panels.inner, s.lane), stores)
        return _Matrix(buffer, offset, simplify_axes(epilogue))

    def _first_visit(self) -> Value | None:
        """Where blocks and panels overlap, only one may update an element in place."""
        s, b = self.s, self.builder
        rows, panels = (b.within(x.flat() - x.overlap, x.size) for x in (s.m, s.panels))
        (past_start,) = substitute([s.column - s.panel * s.lane.extent], s.panels.positions)
        mask = rows & panels & b.within(past_start, s.lane.extent)
        return None if mask.op == "constant" else mask

    def _pointer(self, matrix: _Matrix) -> str:
        """To the first element of a block that is still to be multiplied."""
        s, zero = self.s, self.builder.index(0)
        origin = dict.fromkeys((*s.m.inner, *s.k.inner, s.lane), zero)
        (corner,) = substitute([matrix.offset], origin)
        corner += s.k.overlap * (s.k.uniform_stride(matrix.offset) or 0)
        start = self.e.buffer(matrix.buffer)
        return self.e.f.advance(start, scalar_type(self.dtype), self.e.value(corner).base)

    def _next_panel(self, tiles: int) -> Ahead:
        """Its rows lie far apart, so the processor would not fetch them by itself."""
        s, b = self.s, self.unpacked_b
        if not (self.b.filling and self._is_in_memory(b)) or tiles < 4:
            return Ahead()
        down = s.k.uniform_stride(b.args[0])
        is_cached = (b.args[0].high - b.args[0].low) * self.dtype.itemsize < _OWN_CACHE_BYTES
        if is_cached or stride(b.args[0], s.lane) != 1 or not down:
            return Ahead()
        start = self._pointer(_Matrix(b.attr.buffer, b.args[0] + 2 * self.width - 1))
        return Ahead(start, down, ceil_div(s.k.size, tiles))

    def _multiply_panel(self) -> None:
        e, s = self.e, self.s
        a_down, a_across = s.m.uniform_stride(self.a.offset), s.k.uniform_stride(self.a.offset)
        b_down, c_down = s.k.uniform_stride(self.b.offset), s.m.uniform_stride(self.c.offset)
        depth = e.value(s.k.size - s.k.overlap).base
        earlier_blocks = e.value(sum(s.k.outer, self.builder.index(0))).base
        adds = e.f.emit(f"icmp ne i64 {earlier_blocks}, 0")
        tiles, rest = divmod(s.m.size, s.rows)
        strides = Strides(a_down or 0, a_across or 0, b_down or 0, c_down or 0)
        # Where nothing is added to, the last tile can overlap, which needs no second microkernel.
        last = s.rows if rest and not s.k.outer else rest
        starts = [self._pointer(each) for each in (self.a, self.b, self.c)]
        ahead = self._next_panel(tiles)
        for first, rows, count in ((0, s.rows, tiles), (s.m.size - last, last, 1)):
            if rows:
                looks_ahead = ahead.lines > 0 and rows == s.rows
                kernel = Microkernel(self.dtype, s.lanes, rows, s.vectors, strides, looks_ahead)
                lower = [
                    e.f.advance(x, scalar_type(self.dtype), first * (down or 0))
                    for x, down in zip(starts, (a_down, 0, c_down), strict=True)
                ]
                kernel.call(e.f, lower, depth, count, adds, ahead)

    def emit(self) -> int:
        e, s = self.e, self.s
        blocks = (*s.product.batch, *s.m.outer, *s.panels.outer)
        with contextlib.ExitStack() as block:
            if s.is_parallel:
                block.enter_context(e.task_of(blocks))
            for axis in () if s.is_parallel else blocks:
                block.enter_context(e.axis_loop(axis))
            with contextlib.ExitStack() as loops:
                for axes, matrix in ((s.k.outer, self.a), (s.panels.inner, self.b)):
                    for axis in axes:
                        loops.enter_context(e.axis_loop(axis))
                    if matrix.filling:
                        e.emit(matrix.filling)
                self._multiply_panel()
            if self.c.filling:
                e.emit(self.c.filling)
        return volume(blocks) if s.is_parallel else 1


def emit_gemm(
    e: NestEmitter, nest: Nest, product: Product, scratch: Scratch, may_divide: bool = True
) -> int:
    """Returns the number of tasks."""
    return _Gemm(e, nest, schedule_gemm(nest, product, e.target, may_divide), scratch).emit()
