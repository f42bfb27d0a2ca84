"""Emits loads and stores: of global memory, of shared memory, and of registers.

A local buffer in registers is a variable that holds a tensor, so it is loaded and stored whole.
"""

import functools
import importlib.metadata
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_kiln.codegen.gpu import primitives, shared
from jax_kiln.codegen.gpu.sizes import (
    Sizes,
    alignments,
    sizes_among_constants,
)
from jax_kiln.codegen.gpu.tiles import TileEmitter
from jax_kiln.codegen.kernel.atomics import AtomicUpdate
from jax_kiln.codegen.kernel.ir import Store
from jax_kiln.codegen.kernel.values import (
    Constant,
    Load,
    mask_of,
    needs_wide_indices,
    only,
    stride,
    terms,
)
from jax_kiln.codegen.loops.ir import For, LoopProgram, Matmul, walk
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.dtypes import PRED, DType
from jax_kiln.hlo.scalar import Value

_NEAR = 4  # The longest stride at which neighbouring threads still share a sector.


class _Place(NamedTuple):
    buffer: int
    offset: Value
    masks: Sequence[Value]
    dtype: DType
    """What the offset counts, which may be pairs of the buffer's elements."""


class _Access(NamedTuple):
    address: str
    mask: str
    shape: Sequence[int] = ()
    order: Sequence[int] = ()
    """Of the dimensions as memory is accessed. It is its own inverse, and empty for no change."""

    def permuted(self, tile: str) -> str:
        return f"tl.permute({tile}, {self.order})" if self.order else tile

    def arguments(self, *operands: str) -> str:
        """For a load, store or atomic update of global memory."""
        tiles = [self.address, *operands, *filter(None, [self.mask])]
        if self.order:
            tiles = [self.permuted(f"tl.broadcast_to({x}, {self.shape})") for x in tiles]
        return ", ".join(tiles)


@functools.cache
def _takes_the_first() -> bool:
    """Whether, of dimensions that are not contiguous, Triton runs a warp along the first."""
    installed = importlib.metadata.distributions(name="triton")
    return any(each.version.startswith("3.6.") for each in installed)


def _is_pair_at(offset: Value, dtype: DType) -> bool:
    coefficients, constant = terms(offset)
    is_even = not any(n % 2 for n in (*coefficients.values(), constant))
    return is_even and dtype.itemsize in (2, 4)


def _as_pair(place: _Place) -> _Place:
    twice = dtypes.integer(2 * place.dtype.bits, signed=False)
    return place._replace(offset=place.offset // 2, dtype=twice)


def find_pairs(values: Sequence[Value]) -> dict[Value, Load]:
    """For each of two neighbours that one load can read, as of a complex number: the first."""
    loads, pairs = only(Load, values), dict[Value, Load]()
    places = {(x.buffer, x.offset, x.mask, x.pinned): x for x in loads}
    for x in (x for x in loads if x.offset.free and _is_pair_at(x.offset, x.dtype)):
        if second := places.get((x.buffer, x.offset + 1, x.mask, x.pinned)):
            pairs[x] = pairs[second] = x
    return pairs


def _late_sums(program: LoopProgram) -> set[int]:
    """The locals that products add to in a loop that may not run. ptxas would fill them with a
    constant only once it has passed that loop by, and for that serialise all `wgmma`s."""
    bounded = (x for x in walk(program.body) if isinstance(x, For) and (x.start or x.stop))
    return {x.result.buffer for loop in bounded for x in loop.body if isinstance(x, Matmul)}


class MemoryEmitter(TileEmitter):
    def __init__(self, program: LoopProgram, rank: int, prefix: str, sizes: Sizes) -> None:
        values = program.values()
        super().__init__(rank, needs_wide_indices(values), prefix, sizes)
        self.alignments = alignments(program, values)
        self.variable_constants = sizes_among_constants(values)
        self.program, self._late_sums = program, _late_sums(program)
        self._shared_starts, _ = shared.layout(program)
        self._variables: dict[int, str] = {}
        self.pairs: dict[Value, Load] = {}
        """From `find_pairs`, for the statement at hand."""

    def is_variable(self, buffer: int) -> bool:
        return buffer < 0 and buffer not in self._shared_starts

    def variable(self, buffer: int, element: Value, offset: Value | None = None) -> str:
        """The name of a local buffer. Triton needs it defined in front of all control flow."""
        if buffer not in self._variables:
            name = self._variables[buffer] = next(self._names)
            zero = primitives.constant(0, element.dtype)
            shape = self.shape((offset or element).free)
            self.top.lines.append(f"{name} = {self.broadcast(zero, shape)}")
        return self._variables[buffer]

    # Addresses

    def _coalescing_order(self, place: _Place, free: int) -> list[int]:
        """A swap of dimensions that has a warp run along the shortest stride, or nothing.
        Telling Triton that this one is contiguous would do too, but it takes that for true."""
        blocks = sorted((x for x in self.blocks(free) if x.size > 1), key=lambda x: -x.dimension)
        steps = {x.dimension: stride(place.offset, x.axis) for x in blocks}
        if len(steps) < 2 or 1 in steps.values():
            return []
        nearest = min(
            steps, key=lambda n: _NEAR + 1 if (x := steps[n]) is None else abs(x) or 1 << 62
        )
        order, taken = list(range(self.rank)), min(steps) if _takes_the_first() else max(steps)
        order[nearest], order[taken] = taken, nearest
        return order * (nearest != taken)

    def _access(self, place: _Place, also_free: int = 0, pointee: str = "") -> _Access:
        free, offset = (
            place.offset.free | mask_of(place.masks) | also_free,
            self.value(place.offset),
        )
        if self.shape(free) != self.shape(place.offset.free):
            offset = self.broadcast(f"tl.cast({offset}, {self.index_type})", self.shape(free))
        mask = " & ".join([*self.validity(free), *map(self.value, place.masks)])
        if place.buffer in self._shared_starts:
            nbytes = f"{offset} * {place.dtype.itemsize} + {self._shared_starts[place.buffer]}"
            return _Access(f"{shared.BASE} + tl.cast({nbytes}, tl.int32)", mask)
        if place.dtype is not self.program.buffer(place.buffer).dtype:
            pointee = primitives.type_name(place.dtype)
        base = f"p{place.buffer}" + f".to(tl.pointer_type({pointee}))" * bool(pointee)
        order = self._coalescing_order(place, free)
        return _Access(f"{base} + {offset}", mask, self.shape(free), order)

    # Loads

    def _read(self, place: _Place, pointee: str = "") -> str:
        access = self._access(place, pointee=pointee)
        if place.buffer in self._shared_starts:
            return self.assign(shared.load(access.address, place.dtype, access.mask))
        other = f", other={0.0 if pointee else 0}" * bool(access.mask)
        loaded = access.permuted(f"tl.load({access.arguments()}{other})")
        return self.assign(loaded + " != 0" * (place.dtype is PRED))

    def load(self, x: Load, pointee: str = "") -> str:
        """It is read as a `pointee`, if one is given."""
        if self.is_variable(x.buffer):
            return self.assign(self.variable(x.buffer, x))
        if not (first := self.pairs.get(x)):
            return self._read(_Place(x.buffer, x.offset, x.args[1:], x.dtype), pointee)
        if (first, "pair") not in self.scope.values:
            place = _Place(x.buffer, first.offset, x.args[1:], x.dtype)
            self.scope.values[first, "pair"] = self._read(_as_pair(place))
        half = f"({self.scope.values[first, 'pair']} >> {0 if x is first else x.dtype.bits})"
        code = f"{half}.to({primitives.type_name(x.dtype.storage)})"
        return self.assign(primitives.bitcast(code, x.dtype))

    def needs(self, value: Value) -> Sequence[Value]:
        if isinstance(value, Load) and self.is_variable(value.buffer):
            return ()
        if first := self.pairs.get(value):
            return (first.offset // 2, *first.args[1:])
        return super().needs(value)

    def compute(self, value: Value, args: list[Any]) -> Any:
        return self.load(value) if isinstance(value, Load) else super().compute(value, args)

    # Stores

    def _write(self, place: _Place, name: str, also_free: int) -> None:
        access = self._access(place, also_free)
        if place.buffer in self._shared_starts:
            self.scope.lines.append(shared.store(access.address, name, place.dtype, access.mask))
        else:
            stored = name + ".to(tl.uint8)" * (place.dtype is PRED)
            self.scope.lines.append(f"tl.store({access.arguments(stored)})")

    def _set_variable(self, store: Store) -> None:
        (value,), shape = store.values, self.shape(store.offset.free)
        name = self.variable(store.buffer, value, store.offset)
        tile = self.broadcast(self.value(value), shape)
        if store.buffer in self._late_sums and isinstance(value, Constant):
            tile = primitives.opaque(tile, value.dtype)
        self.scope.lines.append(f"{name} = {tile}")

    def _store_in_memory(self, store: Store) -> None:
        dtype, names = store.values[0].dtype, list(map(self.value, store.values))
        place = _Place(store.buffer, store.offset, [*filter(None, [store.mask])], dtype)
        if len(names) == 2 and _is_pair_at(store.offset, dtype):
            place = _as_pair(place)
            codes = (primitives.bitcast(name, dtype.storage) for name in names)
            low, high = (f"{code}.to({primitives.type_name(place.dtype)})" for code in codes)
            names = [self.assign(f"{low} | {high} << {dtype.bits}")]
        for n, name in enumerate(names):
            self._write(place._replace(offset=place.offset + n), name, mask_of(store.values))

    def store(self, stores: Sequence[Store], may_race: bool) -> None:
        """With `may_race`, threads first wait until all of them have loaded."""
        here = self.scope
        for value in (value for store in stores for value in store.inputs()):
            self.value(value)
        if may_race:
            here.lines.append("tl.debug_barrier()")
        for store in stores:
            if self.is_variable(store.buffer):
                self._set_variable(store)
            else:
                self.scope = here.home(mask_of(store.inputs()))
                self._store_in_memory(store)
                self.scope = here

    def update_atomically(self, store: Store, update: AtomicUpdate, free: int) -> None:
        """Every point of the grid counts, even along an axis that nothing depends on."""
        dtype, masks = update.operand.dtype, [*filter(None, [store.mask])]
        operand = self.broadcast(self.value(update.operand), self.shape(free))
        access = self._access(_Place(store.buffer, store.offset, masks, dtype), free)
        if store.buffer in self._shared_starts:
            line = shared.update(update.opcode, access.address, operand, dtype, access.mask)
        else:
            line = f'tl.atomic_{update.opcode}({access.arguments(operand)}, sem="relaxed")'
        self.scope.lines.append(line)
