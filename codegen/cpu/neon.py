"""The parts of a microkernel that use AArch64's instructions.

Its loads cannot be part of a multiply-add, as x86's can. But a multiply-add can take one lane of a
register as a factor, so one load of `a` serves several steps of the depth, or several rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_kiln.codegen.llvm.writer import Function, vector
from jax_kiln.codegen.loops.ir import BF16_PAIRS, SIGNED_QUADS

DOT_PRODUCTS = {
    SIGNED_QUADS: ("llvm.aarch64.neon.sdot.v4i32.v16i8", "<16 x i8>"),
    BF16_PAIRS: ("llvm.aarch64.neon.bfdot.v4f32.v8bf16", "<8 x bfloat>"),
}
"""By packing: the intrinsic, and the type of its factors."""

_SMMLA = "llvm.aarch64.neon.smmla.v4i32.v16i8", "<16 x i8>"
_FENCE = "llvm.arithmetic.fence.v8bf16"
_WORDS, _HALF = "<4 x i32>", "<2 x i32>"
_LOW_HALVES, _HIGH_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)
_LOW_LANES, _HIGH_LANES = (0, 4, 1, 5), (2, 6, 3, 7)


def dot(f: Function, intrinsic: tuple[str, str], type_name: str, x: str, y: str, total: str) -> str:
    name, narrow = intrinsic
    args = [f"{narrow} {f.pure(f'bitcast {type_name} {each} to {narrow}')}" for each in (x, y)]
    return f.call(type_name, name, f"{type_name} {total}", *args)


def _spread(f: Function, start: str, scalar: str, lanes: int, lane: int, packing: str) -> str:
    """One lane of the vector at `start` in every lane, which LLVM folds into a multiply-add."""
    type_name = vector(scalar, lanes)
    if packing != BF16_PAIRS:
        loaded = f.pure(f"load {type_name}, ptr {start}, align 4")
        return f.shuffle(type_name, loaded, "poison", [lane] * lanes)
    # LLVM's pattern for `bfdot` wants a vector of bf16. The fence keeps the load's type.
    halves = DOT_PRODUCTS[packing][1]
    loaded = f.pure(f"load {halves}, ptr {start}, align 4")
    f.unit.declarations[_FENCE] = f"declare {halves} @{_FENCE}({halves})"
    fenced = f.pure(f"call {halves} @{_FENCE}({halves} {loaded})")
    spread = f.shuffle(halves, fenced, "poison", [2 * lane, 2 * lane + 1] * lanes)
    return f.emit(f"bitcast {halves} {spread} to {type_name}")


class DepthLoop(NamedTuple):
    """Writes the loop over the depth, for rows of `a` that are contiguous along it."""

    f: Function
    scalar: str
    lanes: int
    packing: str
    rows_of_a: Sequence[str]
    b_depth: int | str
    row_of_b: Callable[[str], list[str]]
    multiply_add: Callable[[str, str, str], str]

    def _loop(
        self,
        depth: str,
        steps: int,
        sums: Sequence[str],
        body: Callable[[list[str], list[str], list[str]], list[str]],
    ) -> list[str]:
        """`body` gets pointers to the rows of `a`, to `steps` rows of `b`, and the sums so far."""
        f, type_name = self.f, vector(self.scalar, self.lanes)
        carried = [*((type_name, x) for x in sums), *(("ptr", x) for x in (*self.rows_of_a, "%b"))]
        with f.loop(0, depth, steps, carried) as k:
            *a, first = k.carried[len(sums) :]
            b = [first]
            for _ in range(steps):
                b.append(f.advance(b[-1], self.scalar, self.b_depth))
            totals = body(a, b[:-1], list(k.carried[: len(sums)]))
            k.following = [*totals, *(f.advance(x, self.scalar, steps) for x in a), b[-1]]
        return k.following[: len(sums)]

    def by_lanes(self, depth: str, sums: Sequence[str]) -> list[str]:
        """A vector's worth of steps at a time. Each sum still takes its terms in order."""

        def body(a: list[str], b: list[str], totals: list[str]) -> list[str]:
            for lane, start in enumerate(b):
                right = self.row_of_b(start)
                left = [_spread(self.f, x, self.scalar, self.lanes, lane, self.packing) for x in a]
                terms = zip(((x, y) for x in left for y in right), totals, strict=True)
                totals = [self.multiply_add(*factors, total) for factors, total in terms]
            return totals

        return self._loop(depth, self.lanes, sums, body)

    def by_blocks(self, depth: str, zeros: Sequence[str]) -> list[str]:
        """Two steps of quads at a time. `smmla` keeps a 2 x 2 block of sums in each register."""
        f, vectors = self.f, len(zeros) // len(self.rows_of_a)

        def body(a: list[str], b: list[str], totals: list[str]) -> list[str]:
            rows = [f.emit(f"load {_HALF}, ptr {x}, align 4") for x in a]
            left = [f.shuffle(_HALF, rows[n], rows[n + 1], range(4)) for n in range(0, len(a), 2)]
            for n, (upper, lower) in enumerate(
                zip(self.row_of_b(b[0]), self.row_of_b(b[1]), strict=True)
            ):
                for column, picks in enumerate((_LOW_LANES, _HIGH_LANES), 2 * n):
                    right = f.shuffle(_WORDS, upper, lower, picks)
                    for cell, x in zip(range(column, len(totals), 2 * vectors), left, strict=True):
                        totals[cell] = dot(f, _SMMLA, _WORDS, x, right, totals[cell])
            return totals

        blocks = self._loop(depth, 2, zeros, body)
        return [
            f.shuffle(_WORDS, blocks[top + 2 * n], blocks[top + 2 * n + 1], halves)
            for top in range(0, len(blocks), 2 * vectors)
            for halves in (_LOW_HALVES, _HIGH_HALVES)
            for n in range(vectors)
        ]


def column(f: Function, start: str, scalar: str, lanes: int, rows: int, packing: str) -> list[str]:
    """Each of `rows` adjacent elements in every lane. The last load overlaps the one before."""
    firsts = (min(row - row % lanes, rows - lanes) for row in range(rows))
    return [
        _spread(f, f.advance(start, scalar, first), scalar, lanes, row - first, packing)
        for row, first in enumerate(firsts)
    ]
