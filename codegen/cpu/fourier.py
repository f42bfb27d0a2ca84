"""Translates `Transform` into Stockham stages. Each radix has one function, for all lengths."""

import functools
from collections.abc import Sequence

import numpy as np

from jax_kiln.codegen.cpu.expressions import ExpressionEmitter
from jax_kiln.codegen.cpu.memory import Memory
from jax_kiln.codegen.kernel.builder import ValueBuilder
from jax_kiln.codegen.kernel.ir import Buffer
from jax_kiln.codegen.kernel.values import Combiner
from jax_kiln.codegen.llvm.writer import Function, literal, scalar_type, vector
from jax_kiln.codegen.loops.ir import Transform
from jax_kiln.hlo.dtypes import DType
from jax_kiln.hlo.maths.roots import roots_of_unity
from jax_kiln.hlo.ops.fourier import butterfly, radices_of, rotated
from jax_kiln.hlo.scalar import Value

_PARAMETERS = "ptr %source, ptr %target, ptr %roots, i64 %groups, i64 %span"
_LARGEST_UNROLLED_RADIX = 8


def _step(radix: int, dtype: DType) -> Combiner:
    """From the parts of `radix` points and of the twiddles for all but the first."""
    b = ValueBuilder()

    def compute(parts: Sequence[Value]) -> list[Value]:
        first, *others = map(b.complex, parts[::2], parts[1::2])
        points = [first, *map(rotated, others[: radix - 1], others[radix - 1 :])]
        return [part for z in butterfly(points) for part in z.args]

    return b.combiner([dtype] * (4 * radix - 2), compute)


class _Stage:
    """Writes one stage's function. A complex number is a pair of vectors."""

    def __init__(self, radix: int, dtype: DType, width: int, lanes: int, f: Function) -> None:
        self.radix, self.dtype, self.width, self.lanes, self.f = radix, dtype, width, lanes, f
        self.scalar, f.walks_pointers = scalar_type(dtype), radix > _LARGEST_UNROLLED_RADIX
        self.type_name = vector(self.scalar, lanes)
        self.gap = f.emit(f"mul i64 %span, {2 * width}")
        self.share = f.emit(f"mul i64 {self.gap}, %groups")
        with (
            f.loop(0, self.share, self.gap) as groups,
            f.loop(0, "%span") as k,
            f.loop(0, width, lanes) as lane,
        ):
            self.source, self.target = (
                self._at(
                    self._at(self._at(buffer, groups.counter, n), k.counter, 2 * width),
                    lane.counter,
                    1,
                )
                for buffer, n in (("%source", 1), ("%target", radix))
            )
            self.turn = f.emit(f"mul i64 {k.counter}, {f.emit('mul i64 %groups, 2')}")
            self._unrolled() if radix <= _LARGEST_UNROLLED_RADIX else self._odd_prime()
        f.do("ret void")

    def _at(self, start: str, count: str | int, step: str | int) -> str:
        return self.f.advance(start, self.scalar, self.f.emit(f"mul i64 {step}, {count}"))

    def _load(self, start: str, apart: int) -> list[str]:
        places = start, self.f.advance(start, self.scalar, apart)
        return [self.f.emit(f"load {self.type_name}, ptr {x}") for x in places]

    def _store(self, z: Sequence[str], start: str, apart: int) -> None:
        for part, place in zip(z, (start, self.f.advance(start, self.scalar, apart)), strict=True):
            self.f.do(f"store {self.type_name} {part}, ptr {place}")

    def _spread(self, start: str, count: int) -> list[str]:
        f, scalar = self.f, self.scalar
        numbers = (
            f.emit(f"load {scalar}, ptr {f.advance(start, scalar, n)}") for n in range(count)
        )
        return [f.splat(x, scalar, self.lanes) for x in numbers]

    def _point(self, q: str | int) -> list[str]:
        return self._load(self._at(self.source, q, self.share), self.width)

    def _twiddle(self, q: str | int) -> list[str]:
        return self._spread(self._at("%roots", q, self.turn), 2)

    def _put(self, p: str | int, z: Sequence[str]) -> None:
        self._store(z, self._at(self.target, p, self.gap), self.width)

    def _compute(self, step: Combiner, args: Sequence[str]) -> list[str]:
        return ExpressionEmitter(Memory(self.f), {}).combine(step, args, self.lanes)

    def _unrolled(self) -> None:
        args = [part for q in range(self.radix) for part in self._point(q)]
        args += [part for q in range(1, self.radix) for part in self._twiddle(q)]
        results = self._compute(_step(self.radix, self.dtype), args)
        for p in range(self.radix):
            self._put(p, results[2 * p : 2 * p + 2])

    def _weights(self, block: int) -> str:
        """For each block of results, each pair of points and each result: a cosine and a sine."""
        n, name = self.radix, f"weights_{self.dtype}_{self.radix}_{block}"
        results = np.minimum(np.arange(0, n // 2, block), n // 2 - block)[:, None, None]
        steps = (results + np.arange(1, block + 1)) * np.arange(1, n // 2 + 1)[:, None]
        roots = roots_of_unity(-steps, n).astype(complex)
        weights = roots.view(float).astype(self.dtype.numpy).ravel().tolist()
        listed = ", ".join(f"{self.scalar} {literal(x, self.scalar)}" for x in weights)
        table = f"[{len(weights)} x {self.scalar}] [{listed}]"
        self.f.unit.declarations[name] = f"@{name} = private constant {table}"
        return f"@{name}"

    def _odd_prime(self) -> None:
        """As loops, since its work grows with the square. Results p and n - p share their sums."""
        f, type_name, lanes, half = self.f, self.type_name, self.lanes, self.radix // 2
        pairs, first = f.stack_slot(4 * half * lanes * self.dtype.itemsize), self._point(0)

        def each(instruction: str, z: Sequence[str], w: Sequence[str]) -> list[str]:
            return [
                f.emit(f"{instruction} {type_name} {x}, {y}") for x, y in zip(z, w, strict=True)
            ]

        def mirrored(n: str) -> tuple[str, str]:
            return f.emit(f"add i64 {n}, 1"), f.emit(f"sub i64 {self.radix - 1}, {n}")

        b = ValueBuilder()
        turn = b.combiner(
            [self.dtype] * 4, lambda x: rotated(*map(b.complex, x[::2], x[1::2])).args
        )
        with f.loop(0, half, carried=[(type_name, x) for x in first]) as q:
            z, w = (
                self._compute(turn, self._point(n) + self._twiddle(n)) for n in mirrored(q.counter)
            )
            place, both = self._at(pairs, q.counter, 4 * lanes), each("fadd", z, w)
            self._store(both, place, lanes)
            self._store(each("fsub", z, w), f.advance(place, self.scalar, 2 * lanes), lanes)
            q.following = each("fadd", q.carried, both)
        self._put(0, q.following)

        sizes = (3, 4, 5) if lanes * self.dtype.itemsize == 64 else (2,)  # Four registers each.
        block = min(sizes, key=lambda size: -half % size)
        starts = [(type_name, x) for x in (*first, "zeroinitializer", "zeroinitializer")] * block
        with f.loop(0, half, block) as p:
            weights = self._at(self._weights(block), p.counter, 2 * half)
            with f.loop(0, half, carried=starts) as q:
                place = self._at(pairs, q.counter, 4 * lanes)
                terms = self._load(place, lanes)
                terms += self._load(f.advance(place, self.scalar, 2 * lanes), lanes)
                factors = self._spread(self._at(weights, q.counter, 2 * block), 2 * block)
                q.following = [
                    f.multiply_add(type_name, terms[n % 4], factors[n // 2], total)
                    for n, total in enumerate(q.carried)
                ]
            start = f.smaller(p.counter, half - block)
            for n in range(block):
                real, imag, odd_real, odd_imag = q.following[4 * n : 4 * n + 4]
                sums = each("fadd", (real, imag), (odd_imag, odd_real))
                differences = each("fsub", (real, imag), (odd_imag, odd_real))
                near, far = mirrored(f.emit(f"add i64 {start}, {n}"))
                self._put(near, (sums[0], differences[1]))
                self._put(far, (differences[0], sums[1]))


def emit_transform(e: ExpressionEmitter, s: Transform, roots: Buffer, lanes: int) -> None:
    f, length, span = e.f, roots.size // 2, 1
    source, other = e.buffer(s.data), e.buffer(s.spare)
    radices = radices_of(length) or []
    for number, radix in enumerate(radices):
        # The last stage writes just where it reads, so it can end an odd count in place.
        target = source if number == len(radices) - 1 and number % 2 == 0 else other
        name = f"fft_stage_{roots.dtype}_{radix}_{s.rows}_{lanes}"
        write = functools.partial(_Stage, radix, roots.dtype, s.rows, lanes)
        buffers = f"ptr {source}, ptr {target}, ptr {e.buffer(s.roots)}"
        sizes = f"i64 {length // (radix * span)}, i64 {span}"
        f.do(f"call void {f.unit.helper(name, 'void', _PARAMETERS, write)}({buffers}, {sizes})")
        source, other, span = target, source, span * radix
