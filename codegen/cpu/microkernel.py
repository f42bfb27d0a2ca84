"""The innermost loops of a matrix product: a tile of the result, held in registers."""

from typing import NamedTuple

from jax_kiln.codegen.cpu.llvm import Function, scalar_type, vector
from jax_kiln.hlo.dtypes import DType


class Microkernel(NamedTuple):
    dtype: DType
    lanes: int
    rows: int
    vectors: int
    a_row_stride: int
    a_depth_stride: int
    b_depth_stride: int

    def call(
        self, f: Function, a: str, b: str, c: str, c_stride: int, depth: str, tiles: int, adds: str
    ) -> None:
        """Computes `tiles` tiles, one below the other, and stores them at `c` or `adds`
        them to it."""
        name = "product_" + "_".join(map(str, self)).replace("-", "m")
        parameters = "ptr %a, ptr %b, ptr %c, i64 %c_stride, i64 %depth, i64 %tiles, i1 %adds"
        helper = f.unit.helper(name, "void", parameters, self._write)
        f.do(
            f"call void {helper}(ptr {a}, ptr {b}, ptr {c}, i64 {c_stride}, i64 {depth}, "
            f"i64 {tiles}, i1 {adds})"
        )

    def _write(self, f: Function) -> None:
        scalar = scalar_type(self.dtype)
        type_name, align = vector(scalar, self.lanes * self.vectors), self.dtype.itemsize
        with f.loop(0, "%tiles") as tile:
            first_row = f.emit(f"mul i64 {tile.counter}, {self.rows}")
            a = f.advance("%a", scalar, f.emit(f"mul i64 {first_row}, {self.a_row_stride}"))
            with f.loop(0, "%depth", carried=[(type_name, "zeroinitializer")] * self.rows) as k:
                b_row = f.advance(
                    "%b", scalar, f.emit(f"mul i64 {k.counter}, {self.b_depth_stride}")
                )
                b = f.emit(f"load {type_name}, ptr {b_row}, align {align}")
                a_column = f.advance(
                    a, scalar, f.emit(f"mul i64 {k.counter}, {self.a_depth_stride}")
                )
                for row in range(self.rows):
                    factor = f.emit(
                        f"load {scalar}, ptr {f.advance(a_column, scalar, row * self.a_row_stride)}"
                    )
                    spread = f.splat(factor, scalar, self.lanes * self.vectors)
                    k.following[row] = f.multiply_add(type_name, spread, b, k.carried[row])
            targets = [f.advance("%c", scalar, f.emit(f"mul i64 {first_row}, %c_stride"))]
            for _ in range(1, self.rows):
                targets.append(f.advance(targets[-1], scalar, "%c_stride"))
            before, add = f.scope.block, "fadd" if self.dtype.is_float else "add"
            # Adding afterwards, and not starting from `c`, makes a long sum a blocked one.
            with f.when("%adds"):
                olds = [
                    f.emit(f"load {type_name}, ptr {target}, align {align}") for target in targets
                ]
                sums = [
                    f.emit(f"{add} {type_name} {x}, {y}")
                    for x, y in zip(olds, k.following, strict=True)
                ]
                inside = f.scope.block
            pairs = zip(k.following, sums, strict=True)
            totals = [
                f.emit(f"phi {type_name} [{x}, %{before}], [{y}, %{inside}]") for x, y in pairs
            ]
            for total, target in zip(totals, targets, strict=True):
                f.do(f"store {type_name} {total}, ptr {target}, align {align}")
        f.do("ret void")
