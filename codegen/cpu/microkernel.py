"""The innermost loops of a matrix product: a tile of the result, held in registers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.vectors import CACHE_LINE
from jax_kiln.codegen.cpu import neon
from jax_kiln.codegen.llvm.writer import Function, literal, scalar_type, vector
from jax_kiln.codegen.loops.ir import BF16_PAIRS, BIAS, QUADS
from jax_kiln.hlo.dtypes import DType

_RowOfA = Callable[[str, int], str]

_ROWS_FOR_A_POINTER = 6
_PAIR_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


class Ahead(NamedTuple):
    """The panel of `b` that will be needed next. Each tile fetches a few lines of all its rows."""

    start: str = "null"
    stride: int | str = 0


class Strides(NamedTuple):
    a_row: int | str
    a_depth: int | str
    b_depth: int | str
    c_row: int | str


class Microkernel(NamedTuple):
    dtype: DType
    lanes: int
    rows: int
    vectors: int
    strides: Strides
    lines_ahead: int
    """How many cache lines each step of the depth prefetches."""
    packing: str
    """One of `STEPS_IN_A_LANE`, or nothing."""
    extension: str
    """As the target's `product_extension` gives it."""

    def call(
        self,
        f: Function,
        matrices: Sequence[str],
        depth: str,
        tiles: int,
        adds: str,
        ahead: Ahead,
    ) -> None:
        """Computes `tiles` tiles of a @ b, one below the other, and stores or `adds` them to c."""
        args = dict(zip(("ptr %a", "ptr %b", "ptr %c"), matrices, strict=True))
        args |= {"i64 %depth": depth, "i64 %tiles": str(tiles), "i1 %adds": adds}
        passed = {name: x for name, x in self.strides._asdict().items() if x != 1}
        args |= {f"i64 %{name}": str(x) for name, x in passed.items()}
        general = self._replace(strides=self.strides._replace(**{x: f"%{x}" for x in passed}))
        if self.lines_ahead:
            names = "ptr %ahead", "i64 %ahead_stride"
            args |= zip(names, map(str, ahead), strict=True)
        parts = self.dtype, self.lanes, self.rows, self.vectors, *general.strides, self.lines_ahead
        suffix = "_".join(map(str, parts)).replace("-", "m").replace("%", "")
        name = f"product{self.packing}{self.extension}_{suffix}"
        helper = f.unit.helper(name, "void", ", ".join(args), general._write)
        f.do(f"call void {helper}({', '.join(f'{x.split()[0]} {args[x]}' for x in args)})")

    @property
    def _rows_for_a_pointer(self) -> int:
        return _ROWS_FOR_A_POINTER if isinstance(self.strides.a_row, str) else self.rows

    def _rows_of_a(self, f: Function) -> _RowOfA:
        """Gives the address of a row from a pointer to one a little above it.

        An x86 address can scale a register by 2 or 4, so three registers reach six rows.
        """
        scalar, step = scalar_type(self.dtype), self.strides.a_row
        if isinstance(step, int):
            return lambda pointer, row: f.advance(pointer, scalar, row * step)
        odd = {n: f.emit(f"mul i64 {step}, {n * self.dtype.itemsize}") for n in (1, 3, 5)}

        def address(pointer: str, row: int) -> str:
            scale = row & -row
            return f.advance(pointer, f"i{8 * scale}", odd[row // scale]) if row else pointer

        return address

    def _multiply_add(self, f: Function, x: str, y: str, total: str) -> str:
        type_name = vector(scalar_type(self.dtype), self.lanes)
        if not self.packing:
            return f.multiply_add(type_name, x, y, total)
        if self.extension:  # Only the second factor can be a lane.
            return neon.dot(f, neon.DOT_PRODUCTS[self.packing], type_name, y, x, total)
        if self.packing == QUADS:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            return f.call(type_name, name, *(f"{type_name} {each}" for each in (total, x, y)))
        halves = vector("bfloat" if self.packing == BF16_PAIRS else "i16", 2 * self.lanes)
        args = [f"{halves} {f.pure(f'bitcast {type_name} {each} to {halves}')}" for each in (x, y)]
        if self.packing == BF16_PAIRS:
            name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * self.lanes}"
            return f.call(type_name, name, f"{type_name} {total}", *args)
        # Where the processor has VNNI, LLVM makes one instruction of this and the add.
        products = f.call(type_name, _PAIR_PRODUCTS[self.lanes], *args)
        return f.emit(f"add {type_name} {total}, {products}")

    def _row_of_b(self, f: Function, start: str) -> list[str]:
        scalar = scalar_type(self.dtype)
        load = f"load {vector(scalar, self.lanes)}, ptr {{}}, align {self.dtype.itemsize}"
        return [
            f.emit(load.format(f.advance(start, scalar, n * self.lanes)))
            for n in range(self.vectors)
        ]

    def _share_ahead(self, f: Function, tile: str) -> Ahead | None:
        """Once the first tiles have fetched the whole panel, the others stay on one line of it."""
        if not self.lines_ahead:
            return None
        nbytes = self.vectors * self.lanes * self.dtype.itemsize
        first = f.emit(f"mul i64 {tile}, {self.lines_ahead * CACHE_LINE}")
        step = f.select(f.emit(f"icmp ult i64 {first}, {nbytes}"), "i64", "%ahead_stride", "0", 1)
        return Ahead(f.advance("%ahead", "i8", f.smaller(first, nbytes - 1)), step)

    def _prefetch_row(self, f: Function, start: str) -> None:
        for line in range(self.lines_ahead):
            f.prefetch(f.advance(start, "i8", line * CACHE_LINE))

    def _step_by_step(
        self,
        f: Function,
        depth: str,
        sums: Sequence[str],
        starts: Sequence[str],
        row_of_a: _RowOfA,
        ahead: Ahead | None = None,
    ) -> list[str]:
        """The loop over the depth. `starts` are the pointers into `a`, and then that into `b`."""
        scalar, apart = scalar_type(self.dtype), self._rows_for_a_pointer
        carried = [*((vector(scalar, self.lanes), x) for x in sums), *(("ptr", x) for x in starts)]
        with f.loop(0, depth, carried=carried + ([("ptr", ahead.start)] if ahead else [])) as k:
            *a, row = k.carried[len(sums) : len(carried)]
            if ahead:
                self._prefetch_row(f, k.carried[-1])
            b, column = self._row_of_b(f, row), []
            if self.extension and self.strides.a_row == 1 and self.rows >= self.lanes:
                column = neon.column(f, a[0], scalar, self.lanes, self.rows, self.packing)
            for cell, (r, n) in enumerate(itertools.product(range(self.rows), range(self.vectors))):
                if column:
                    spread = column[r]
                else:
                    factor = f.pure(f"load {scalar}, ptr {row_of_a(a[r // apart], r % apart)}")
                    spread = f.splat(factor, scalar, self.lanes)
                k.following[cell] = self._multiply_add(f, spread, b[n], k.carried[cell])
            steps = *(self.strides.a_depth for _ in a), self.strides.b_depth
            pairs = zip(
                k.carried[len(sums) :], steps + ((ahead.stride,) if ahead else ()), strict=True
            )
            k.following[len(sums) :] = (f.advance(x, scalar, step) for x, step in pairs)
        return k.following[: len(sums)]

    def _in_groups_of_steps(
        self, f: Function, zeros: Sequence[str], a: Sequence[str], row_of_a: _RowOfA
    ) -> list[str]:
        """The same with NEON, for all the steps that fill a group, and then for the rest."""
        scalar, apart, b_depth = (
            scalar_type(self.dtype),
            self._rows_for_a_pointer,
            self.strides.b_depth,
        )
        type_name = vector(scalar, self.lanes)
        rows = [row_of_a(a[r // apart], r % apart) for r in range(self.rows)]
        parts = functools.partial(self._row_of_b, f), functools.partial(self._multiply_add, f)
        tile = neon.DepthLoop(f, scalar, self.lanes, self.packing, rows, b_depth, *parts)
        has_blocks = self.extension == "i8mm" and self.rows % 2 == 0 and self.rows >= 4
        write, steps = (tile.by_blocks, 2) if has_blocks else (tile.by_lanes, self.lanes)
        rest = f.emit(f"and i64 %depth, {steps - 1}")
        done = f.emit(f"sub i64 %depth, {rest}")
        has_groups, has_rest = (f.emit(f"icmp ne i64 {each}, 0") for each in (done, rest))
        sums = f.replace_when(has_groups, type_name, zeros, lambda: write(done, zeros))

        def finish() -> list[str]:
            b = f.advance("%b", scalar, f.emit(f"mul i64 {done}, {b_depth}"))
            starts = [*(f.advance(x, scalar, done) for x in a), b]
            return self._step_by_step(f, rest, sums, starts, row_of_a)

        return f.replace_when(has_rest, type_name, sums, finish)

    def _write(self, f: Function) -> None:
        """Each machine vector is a value of its own: LLVM would pad three of them to four."""
        scalar, row_of_a = scalar_type(self.dtype), self._rows_of_a(f)
        type_name, align = vector(scalar, self.lanes), self.dtype.itemsize
        cells = list(itertools.product(range(self.rows), range(self.vectors)))

        def moved(pointer: str, count: str, step: int | str) -> str:
            return f.advance(pointer, scalar, f.emit(f"mul i64 {count}, {step}"))

        def rows_of(matrix: str, first: str, step: int | str) -> list[str]:
            starts = [moved(matrix, first, step)]
            for _ in range(1, self.rows):
                starts.append(f.advance(starts[-1], scalar, step))
            return starts

        def load(pointer: str) -> str:
            return f.emit(f"load {type_name}, ptr {pointer}, align {align}")

        starts = [(type_name, "zeroinitializer")] * self.vectors
        if self.packing == QUADS:  # The sums start below zero, by what the bias in `a` will add.
            with f.loop(0, "%depth", carried=starts) as k:
                bias = literal(BIAS, scalar, self.lanes)
                terms = zip(
                    self._row_of_b(f, moved("%b", k.counter, self.strides.b_depth)),
                    k.carried,
                    strict=True,
                )
                k.following = [self._multiply_add(f, bias, *each) for each in terms]
            starts = [
                (type_name, f.emit(f"sub {type_name} zeroinitializer, {x}")) for x in k.following
            ]
        with f.loop(0, "%tiles") as tile:
            first_row = f.emit(f"mul i64 {tile.counter}, {self.rows}")
            firsts = range(0, self.rows, self._rows_for_a_pointer)
            tops = (f.emit(f"add i64 {first_row}, {n}") for n in firsts)
            a = [moved("%a", top, self.strides.a_row) for top in tops]
            rows = rows_of("%c", first_row, self.strides.c_row)
            if self.lines_ahead:
                for start in rows:
                    f.prefetch(f.advance(start, scalar, self.vectors * self.lanes - 1))
            sums, ahead = [x for _, x in starts] * self.rows, self._share_ahead(f, tile.counter)
            if self.extension and self.strides.a_depth == 1:
                if ahead:
                    with f.when(f.emit(f"icmp ne i64 {ahead.stride}, 0")), f.loop(0, "%depth") as k:
                        self._prefetch_row(f, moved(ahead.start, k.counter, ahead.stride))
                sums = self._in_groups_of_steps(f, sums, a, row_of_a)
            else:
                sums = self._step_by_step(f, "%depth", sums, [*a, "%b"], row_of_a, ahead)
            targets = [f.advance(rows[row], scalar, n * self.lanes) for row, n in cells]
            add = "fadd" if self.dtype.is_float else "add"

            def added() -> list[str]:
                """Adding afterwards, and not starting from `c`, makes a long sum a blocked one."""
                pairs = zip(targets, sums, strict=True)
                return [f.emit(f"{add} {type_name} {load(target)}, {x}") for target, x in pairs]

            totals = f.replace_when("%adds", type_name, sums, added)
            for total, target in zip(totals, targets, strict=True):
                f.do(f"store {type_name} {total}, ptr {target}, align {align}")
        f.do("ret void")
