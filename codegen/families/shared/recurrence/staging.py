"""Copies what each lane reads again and again into a local buffer that has the lanes innermost."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.kernel.ir import Nest, Store
from jax_kiln.codegen.kernel.substitution import builder_of
from jax_kiln.codegen.kernel.values import Load, mask_of, only, reachable, stride, terms, varying
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import LoopProgram, nests_of
from jax_kiln.hlo.scalar import Index, Value


class _Copy(NamedTuple):
    local: int
    first: int
    last: int
    row: int
    """If it is summed down columns, the length of a row. The copy is then transposed. Else 1."""

    def offset(self, place: Value, lane: Value) -> Value:
        place, rows = place - self.first, (self.last - self.first + 1) // self.row
        return (place % self.row * rows + place // self.row) * lane.extent + lane


class Staging:
    """For one task of a batch, which would otherwise gather each lane's matrix at every step."""

    def __init__(self, lane: Value, tasks: Index) -> None:
        self.b, self.lane, self._outer = builder_of(lane), lane, mask_of([lane, *tasks])
        self._copies: dict[tuple[int, Value], _Copy] = {}

    def _split(self, load: Load) -> tuple[Value, Value] | None:
        """A strided load's offset, as where a lane's part starts and a place within that."""
        if load.buffer < 0 or load.mask or stride(load.offset, self.lane) in (0, 1):
            return None
        parts = terms(load.offset)[0].items()
        start = self.b.affine({x: n for x, n in parts if x.free and self._is_fixed(x)}, 0)
        place = load.offset - start
        return None if place.free & self._outer or not start.free else (start, place)

    def _is_fixed(self, index: Value) -> bool:
        return not index.free & ~self._outer and not only(Load, reachable([index]))

    def plan(
        self,
        program: LoopProgram,
        nests: Sequence[Nest],
        steps: float,
        room: int,
        p: ProgramBuilder,
    ) -> None:
        """For `nests` that run `steps` times. The smallest parts come first, up to `room` bytes."""
        written = {x.buffer for nest in nests_of(program.body) for x in nest.stores}
        spans: dict[tuple[int, Value], tuple[int, int, float]] = {}
        rows = collections.defaultdict[tuple[int, Value], set[int]](set)
        for nest in nests:
            summed = [axis for axis in nest.regions.axes if axis not in nest.grid]
            for load in only(Load, nest.values):
                if load.buffer not in written and (split := self._split(load)):
                    start, place = split
                    first, last, reads = spans.get((load.buffer, start), (place.low, place.high, 0))
                    steps_down = (stride(place, axis) or 1 for axis in summed)
                    rows[load.buffer, start].add(max([1, *steps_down]))
                    reads += steps * nest.regions.trips(place.free)
                    spans[load.buffer, start] = min(first, place.low), max(last, place.high), reads
        for key, (first, last, reads) in sorted(spans.items(), key=lambda x: x[1][1] - x[1][0]):
            dtype, size = program.buffer(key[0]).dtype, (last - first + 1) * self.lane.extent
            if reads >= 2 * (last - first + 1) and size * dtype.itemsize <= room:
                room -= size * dtype.itemsize
                row = min(rows[key]) if (last - first + 1) % min(rows[key]) == 0 else 1
                self._copies[key] = _Copy(p.local(dtype, size), first, last, row)

    def fills(self, program: LoopProgram) -> Iterator[Nest]:
        for (buffer, start), copy in self._copies.items():
            axes = (
                self.b.new_axis((copy.last - copy.first + 1) // copy.row),
                self.b.new_axis(copy.row),
            )
            place = axes[0] * copy.row + axes[1] + copy.first
            value = self.b.load(buffer, program.buffer(buffer).dtype, start + place)
            store = Store(copy.local, copy.offset(place, self.lane), (value,))
            yield Nest(varying((*axes, self.lane)), [store])

    def staged(self, load: Load) -> Value | None:
        """The same load, from its copy if it has one."""
        start, place = (self._split(load) if self._copies else None) or (load, load)
        copy = self._copies.get((load.buffer, start))
        if copy is None or place.low < copy.first or place.high > copy.last:
            return None
        return self.b.load(copy.local, load.dtype, copy.offset(place, self.lane))
