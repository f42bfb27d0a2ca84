"""The innermost loops of a matrix product: a tile of the result, held in registers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln.codegen.cpu.llvm import Function, scalar_type, vector
from jax_kiln.hlo.dtypes import DType


class Ahead(NamedTuple):
    """Cache lines that will be needed next, to be fetched a few with each tile."""

    start: str = "null"
    stride: int = 0
    lines: int = 0


class Microkernel(NamedTuple):
    dtype: DType
    lanes: int
    rows: int
    vectors: int
    a_row_stride: int
    a_depth_stride: int
    b_depth_stride: int
    looks_ahead: bool

    def call(
        self,
        f: Function,
        matrices: Sequence[str],
        c_stride: int,
        depth: str,
        tiles: int,
        adds: str,
        ahead: Ahead,
    ) -> None:
        """Computes `tiles` tiles of a @ b, one below the other, and stores or `adds` them to c."""
        args = dict(zip(("ptr %a", "ptr %b", "ptr %c"), matrices, strict=True))
        args |= {"i64 %c_stride": str(c_stride), "i64 %depth": depth, "i64 %tiles": str(tiles)}
        args |= {"i1 %adds": adds}
        if self.looks_ahead:
            names = "ptr %ahead", "i64 %ahead_stride", "i64 %lines"
            args |= zip(names, map(str, ahead), strict=True)
        name = "product_" + "_".join(map(str, self)).replace("-", "m")
        helper = f.unit.helper(name, "void", ", ".join(args), self._write)
        f.do(f"call void {helper}({', '.join(f'{x.split()[0]} {args[x]}' for x in args)})")

    def _write(self, f: Function) -> None:
        """Each machine vector is a value of its own: LLVM would pad three of them to four."""
        scalar = scalar_type(self.dtype)
        type_name, align = vector(scalar, self.lanes), self.dtype.itemsize
        cells = list(itertools.product(range(self.rows), range(self.vectors)))

        def moved(pointer: str, count: str, step: int | str) -> str:
            return f.advance(pointer, scalar, f.emit(f"mul i64 {count}, {step}"))

        def load(pointer: str) -> str:
            return f.emit(f"load {type_name}, ptr {pointer}, align {align}")

        with f.loop(0, "%tiles") as tile:
            first_row = f.emit(f"mul i64 {tile.counter}, {self.rows}")
            a = moved("%a", first_row, self.a_row_stride)
            rows = [moved("%c", first_row, "%c_stride")]
            for _ in range(1, self.rows):
                rows.append(f.advance(rows[-1], scalar, "%c_stride"))
            if self.looks_ahead:
                for start in rows:
                    f.prefetch(f.advance(start, scalar, self.vectors * self.lanes - 1))
                lines = moved("%ahead", f.emit(f"mul i64 {tile.counter}, %lines"), "%ahead_stride")
                with f.loop(0, "%lines") as line:
                    f.prefetch(moved(lines, line.counter, "%ahead_stride"))
            with f.loop(0, "%depth", carried=[(type_name, "zeroinitializer")] * len(cells)) as k:
                a_column = moved(a, k.counter, self.a_depth_stride)
                b_row = moved("%b", k.counter, self.b_depth_stride)
                b = [load(f.advance(b_row, scalar, n * self.lanes)) for n in range(self.vectors)]
                for cell, (row, n) in enumerate(cells):
                    factor = f.pure(
                        f"load {scalar}, ptr {f.advance(a_column, scalar, row * self.a_row_stride)}"
                    )
                    spread = f.splat(factor, scalar, self.lanes)
                    k.following[cell] = f.multiply_add(type_name, spread, b[n], k.carried[cell])
            targets = [f.advance(rows[row], scalar, n * self.lanes) for row, n in cells]
            add = "fadd" if self.dtype.is_float else "add"

            def added() -> list[str]:
                """Adding afterwards, and not starting from `c`, makes a long sum a blocked one."""
                pairs = zip(targets, k.following, strict=True)
                return [f.emit(f"{add} {type_name} {load(target)}, {x}") for target, x in pairs]

            totals = f.replace_when("%adds", type_name, k.following, added)
            for total, target in zip(totals, targets, strict=True):
                f.do(f"store {type_name} {total}, ptr {target}, align {align}")
        f.do("ret void")
