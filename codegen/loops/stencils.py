"""Lowers a loop whose steps read only nearby rows of its arrays, for tiling in time.

Row numbers wrap around, so that a periodic boundary is one more neighbour. A fusion that reads rows
up to `r` away from its own lags `r` rows behind those that make them.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.analysis.dataflow import (
    Output,
    array_of,
    copy,
    made_by,
    overwritten_inputs,
)
from jax_kiln.codegen.analysis.loop_state import invariant_numbers, state_number
from jax_kiln.codegen.kernel.ir import Kernel, Nest
from jax_kiln.codegen.kernel.lowering import Lowering, buffer_for
from jax_kiln.codegen.kernel.splitting import split_along, split_at_seams
from jax_kiln.codegen.kernel.substitution import move_accesses
from jax_kiln.codegen.kernel.values import Fold, Load, mask_of, only, reachable, stride
from jax_kiln.codegen.loops.lowering import StepWriter
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Computation, Instruction
from jax_kiln.hlo.scalar import Value
from jax_kiln.hlo.shape import Shape

_ROW = 1 << 40  # An offset into a window has its row above this, and its place in the row below.
_FEWEST_ROWS = 32
_MOST_WHOLE_BYTES = 1024
_MOST_PARTS = 8  # Of a nest.


class NoStencil(Exception):
    """The loop has a step that needs more than nearby rows."""


@dataclasses.dataclass(eq=False)
class SlidingWindow:
    """An array that each step makes anew. It is kept a few rows at a time, or whole if small."""

    shape: Shape
    dim: int | None
    """That of its rows."""
    lag: int = 0
    """How many rows behind the start of its step it is complete."""

    @property
    def rows(self) -> int:
        return 1 if self.dim is None else self.shape.dims[self.dim]

    @property
    def row_size(self) -> int:
        return buffer_for(self.shape).size // self.rows


class Version(NamedTuple):
    window: SlidingWindow
    age: int
    """How many steps ago it was made."""


class Part(NamedTuple):
    """A nest in which each step of `axis` writes the next row, from `first` on.

    Its offsets into windows count rows from that one.
    """

    nest: Nest
    axis: Value
    first: Value
    lag: int
    reads: list[tuple[Version, int]]
    """With how far from its own row, at most."""


class Phases(NamedTuple):
    copies_in: list[Part]
    step: list[Part]
    copies_out: list[Part]


@dataclasses.dataclass(eq=False, kw_only=True)
class StencilKernel(Kernel):
    steps: int
    rows: int
    versions: list[Version]
    """What the buffers below 0 stand for."""
    by_row: Phases
    whole: Phases
    """The parts that make small arrays, such as the time. They read no windows of rows."""

    @property
    def lag(self) -> int:
        """Of each step behind the one before."""
        return max(part.lag for part in self.by_row.step)


def row_and_place(offset: Value) -> tuple[Value, Value]:
    row = (offset + _ROW // 2) // _ROW  # A masked load's place may be just outside its row.
    return row, offset - row * _ROW


def _window_of(shape: Shape) -> SlidingWindow:
    if shape.nbytes <= _MOST_WHOLE_BYTES:
        return SlidingWindow(shape, None)
    for dim, (size, step) in enumerate(zip(shape.dims, shape.strides, strict=True)):
        if size >= _FEWEST_ROWS and step > 1:
            return SlidingWindow(shape, dim)
    raise NoStencil


def _windows_in(body: Computation) -> dict[Output, SlidingWindow]:
    """An update in place shares the window of an array that nothing else needs."""
    windows, users = dict[Output, SlidingWindow](), body.users()
    for x in (each for each in body.instructions if each.opcode == "fusion"):
        for array in made_by(x):
            number = overwritten_inputs(x).get(array.leaf)
            old = None if number is None else x.operands[number]
            is_spent = old in users and users[old] == [x] and x.operands.count(old) == 1
            shared = windows.get(Output(old)) if old and is_spent else None
            windows[array] = shared or _window_of(array.shape)
    return windows


class _StencilLowering(Lowering):
    def __init__(self, fusion: Instruction, loop: Instruction, target: Target) -> None:
        super().__init__(target)
        self.body, writer = loop.called[1], StepWriter(fusion, target)
        self.constants, self.invariant = writer.constants, invariant_numbers(loop)
        self.windows = _windows_in(self.body)
        self.kernel = StencilKernel(
            writer.p.program.buffers,
            len(fusion.operands),
            [],
            steps=loop["trips"],
            rows=max((x.rows for x in self.windows.values()), default=1),
            versions=[],
            by_row=Phases([], [], []),
            whole=Phases([], [], []),
        )

    def _offset(self, buffer: int, index: Sequence[Value]) -> Value:
        number = self.buffers[buffer]
        if number >= 0 or (dim := self.kernel.versions[~number].window.dim) is None:
            return super()._offset(buffer, index)
        shape = self.shapes[buffer]
        steps = (x // shape.dims[dim] if x > shape.strides[dim] else x for x in shape.strides)
        within = (pair for n, pair in enumerate(zip(index, steps, strict=True)) if n != dim)
        return self.combine(*within) * (1 + shape.dtype.is_complex) + index[dim] * _ROW

    def buffer_of(self, x: Instruction, age: int = 0) -> int:
        """State is what an earlier step made."""
        if (leaf := state_number(self.body, x)) is None and x.opcode != "constant":
            return self._number(array_of(x), age)
        if leaf is None or leaf in self.invariant:
            if age:
                raise NoStencil
            return self.constants[x] if leaf is None else leaf
        if age > len(self.body.results):  # Parts of the state only change places.
            raise NoStencil
        return self.buffer_of(self.body.results[leaf], age + 1)

    def _number(self, array: Output, age: int = 0) -> int:
        if (version := Version(self.windows[array], age)) not in self.kernel.versions:
            self.kernel.versions.append(version)
        return ~self.kernel.versions.index(version)

    def _rows_in(self, accesses: Sequence[tuple[int, Value]]) -> list[tuple[Version, Value]]:
        found = ((self.kernel.versions[~n], offset) for n, offset in accesses if n < 0)
        return [(x, row_and_place(offset)[0]) for x, offset in found if x.window.dim is not None]

    def _own_row(self, nest: Nest) -> tuple[Value, Value] | None:
        """Its axis of rows, and the row that it writes or copies out. None if it has no rows."""
        stored = self._rows_in([(x.buffer, x.offset) for x in nest.stores])
        loaded = self._rows_read_by(nest.roots)
        if not stored and not loaded:
            return None
        if len(stored) != sum(x.buffer < 0 for x in nest.stores):
            raise NoStencil
        row, *others = {row for _, row in stored or loaded}
        axis = next((x for x in nest.grid if stride(row, x) == 1), self.index(0))
        if others or (row - axis).free & mask_of(nest.grid) or self._rows_read_by([row]):
            raise NoStencil
        return axis, row

    def _rows_read_by(self, values: Sequence[Value]) -> list[tuple[Version, Value]]:
        return self._rows_in([(x.buffer, x.offset) for x in only(Load, reachable(values))])

    def _parts(self, nest: Nest) -> Iterator[Part]:
        if nest.serial or only(Fold, nest.values):  # Tiling could regroup a sum.
            raise NoStencil
        axis, _ = self._own_row(nest) or (self.index(0), None)
        bands = split_along(nest, axis) if axis.free else [nest]
        if len(bands) > _MOST_PARTS:
            raise NoStencil
        for band in bands:
            yield from map(self._part, split_at_seams(band, _MOST_PARTS))

    def _part(self, nest: Nest) -> Part:
        axis, own = self._own_row(nest) or (self.index(0), self.index(0))
        rows = self.kernel.rows

        def relative(buffer: int, offset: Value) -> tuple[int, Value]:
            if not self._rows_in([(buffer, offset)]):
                return buffer, offset
            row, place = row_and_place(offset)
            if (apart := row - own).low != apart.high:
                raise NoStencil
            return buffer, place + ((apart.low + rows // 2) % rows - rows // 2) * _ROW

        nest = move_accesses(nest, relative)
        reads = [(x, abs(row.low)) for x, row in self._rows_read_by(nest.roots)]
        return Part(nest, axis, own - axis, 0, reads)

    def parts_of(self, fusion: Instruction, buffers: Sequence[int]) -> list[Part]:
        return [part for nest in self.nests_of(fusion, buffers, {}) for part in self._parts(nest)]

    def copy(self, shape: Shape, source: int, target: int) -> list[Part]:
        b = Builder()
        return self.parts_of(copy(b, b.parameter(shape), shape), [source, target])

    def phases_for(self, number: int) -> Phases:
        is_whole = self.kernel.versions[~number].window.dim is None
        return self.kernel.whole if is_whole else self.kernel.by_row

    def add_step(self, fusion: Instruction) -> None:
        inputs = list(map(self.buffer_of, fusion.operands))
        outputs = list(map(self._number, made_by(fusion)))
        made = [self.kernel.versions[~n].window for n in outputs]
        parts = []
        for result, operand in overwritten_inputs(fusion).items():
            if inputs[operand] != outputs[result]:
                parts += self.copy(made[result].shape, inputs[operand], outputs[result])
        parts += self.parts_of(fusion, inputs + outputs)
        reads = [read for part in parts for read in part.reads]
        if any(x.window in made and not x.age and reach for x, reach in reads):
            raise NoStencil
        if len({x.dim is None for x in made}) > 1:
            raise NoStencil
        needed = (reach + (0 if x.age else x.window.lag) for x, reach in reads)
        lag = max([*needed, *(window.lag for window in made)])
        for window in made:
            window.lag = lag
        self.phases_for(outputs[0]).step.extend(part._replace(lag=lag) for part in parts)


def lower_stencil(fusion: Instruction, loop: Instruction, target: Target) -> StencilKernel:
    """The fusion's operands are the start of the loop's state, and its results those that change.

    Raises `NoStencil`.
    """
    b, count = _StencilLowering(fusion, loop, target), len(fusion.operands)
    for step in b.body.instructions:
        if step.opcode == "fusion" and step.shape.nbytes:
            b.add_step(step)
    carried = [x for x in made_by(loop) if x.leaf < count]
    numbers = [b.buffer_of(b.body.results[x.leaf], age=1) for x in carried]
    if len(set(numbers)) < len(numbers):
        raise NoStencil
    for result, (x, number) in enumerate(zip(carried, numbers, strict=True)):
        b.phases_for(number).copies_in.extend(b.copy(x.shape, x.leaf, number))
        b.phases_for(number).copies_out.extend(b.copy(x.shape, number, count + result))
    if not b.kernel.by_row.step:
        raise NoStencil
    return b.kernel
