"""Vector loads and stores. How an offset varies across the lanes decides the instructions."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.vectors import CACHE_LINE, WIDEST_SHUFFLED_STRIDE, tile_side
from jax_kiln.codegen.cpu import avx512
from jax_kiln.codegen.llvm.writer import Function, lane_numbers, literal, scalar_type, vector
from jax_kiln.hlo.dtypes import PRED, DType
from jax_kiln.support.integers import power_of_two_above

_ZEROS = "@zeros = private constant [1024 x i8] zeroinitializer, align 64"
_FEWEST_COPIED_LANES = 32  # Moving each lane by instructions of its own would be slow to compile.
_COPIED_AT_ONCE = 8
_WIDEST_MASKED_STRIDE = 4


class Register(NamedTuple):
    name: str
    width: int = 1


class Lanes(NamedTuple):
    """An index in each lane: base + stride * lane + offsets[lane]."""

    base: str
    width: int = 1
    stride: int = 0
    offsets: str | None = None


class Fresh:
    """Which lanes of a loop's vector are new. Only the last vector can have any that are not.

    Most loops never ask, so each answer is written when it is first wanted.
    """

    def __init__(self, f: Function, counter: str, start: str, width: int) -> None:
        self._f, self._counter, self._start, self._width = f, counter, start, width

    def _overlap(self) -> str:
        f = self._f
        return f.pure(f"trunc i64 {f.pure(f'sub i64 {self._counter}, {self._start}')} to i32")

    @property
    def lanes(self) -> str:
        numbers = f"{vector('i32', self._width)} {lane_numbers(range(self._width))}"
        overlap = self._f.splat(self._overlap(), "i32", self._width)
        return self._f.pure(f"icmp sge {numbers}, {overlap}")

    @property
    def is_partial(self) -> str:
        return self._f.pure(f"icmp ne i64 {self._counter}, {self._start}")


def _stored_type(dtype: DType) -> str:
    return "i8" if dtype is PRED else scalar_type(dtype)


def _spans_few(index: Lanes, itemsize: int) -> bool:
    """Whether one masked load should cover all the lanes, and the gaps between them."""
    widest = _WIDEST_MASKED_STRIDE if itemsize >= 4 else 1
    return not index.offsets and 1 <= index.stride <= widest


class Memory:
    def __init__(
        self, f: Function, index_type: str = "i32", has_mask_registers: bool = False
    ) -> None:
        self.f, self._has_mask_registers = f, has_mask_registers
        self.is_brief = False
        """Of the nest at hand."""
        self.index_type = index_type
        """For indices held in vectors. Scalar ones are always i64."""

    def varying_part(self, index: Lanes) -> str:
        type_name = vector(self.index_type, index.width)
        ramp = lane_numbers([index.stride * lane for lane in range(index.width)], self.index_type)
        if index.offsets and index.stride:
            return self.f.pure(f"add {type_name} {index.offsets}, {ramp}")
        return index.offsets or ramp

    def as_vector(self, index: Lanes) -> str:
        f, base = self.f, index.base
        if base == "0":
            return self.varying_part(index)
        if self.index_type != "i64":
            base = f.pure(f"trunc i64 {base} to {self.index_type}")
        spread = f.splat(base, self.index_type, index.width)
        type_name = vector(self.index_type, index.width)
        return f.pure(f"add {type_name} {spread}, {self.varying_part(index)}")

    def _pointers(self, scalar: str, start: str, offsets: str, width: int) -> str:
        type_name = vector(self.index_type, width)
        return self.f.emit(f"getelementptr {scalar}, ptr {start}, {type_name} {offsets}")

    def load(
        self,
        buffer: str,
        dtype: DType,
        index: Lanes,
        mask: Register | None = None,
        strays: bool = False,
    ) -> Register:
        """If it `strays`, then with all lanes off the index may lie far outside the buffer."""
        f, scalar, width = self.f, _stored_type(dtype), max(index.width, mask.width if mask else 1)
        if strays and mask and mask.width > 1 and _spans_few(index, dtype.itemsize):
            # On a page that was never touched, even such a load takes hundreds of cycles.
            f.unit.declarations["zeros"] = _ZEROS
            start = f.advance(buffer, scalar, index.base)
            buffer = f.select(f.any_lane(mask.name, width), "ptr", start, "@zeros", 1)
            index = index._replace(base="0")
        name = self._load(buffer, scalar, dtype.itemsize, index._replace(width=width), mask)
        if dtype is PRED:
            name = self.f.emit(f"icmp ne {vector(scalar, width)} {name}, zeroinitializer")
        return Register(name, width)

    def look_up(self, table: str, dtype: DType, size: int, index: Lanes) -> Register:
        places = self.as_vector(index), self.index_type, index.width
        return Register(avx512.look_up(self.f, dtype, table, size, *places), index.width)

    def _load(
        self, buffer: str, scalar: str, align: int, index: Lanes, mask: Register | None
    ) -> str:
        f, width, stride = self.f, index.width, index.stride
        type_name, start = vector(scalar, width), f.advance(buffer, scalar, index.base)
        if mask and mask.width > 1 and _spans_few(index, align):
            return self._load_masked(start, scalar, align, stride, mask)
        if width == 1 or (stride == 1 and not index.offsets):
            if mask:
                f.unit.declarations["zeros"] = _ZEROS
                start = f.emit(f"select i1 {mask.name}, ptr {start}, ptr @zeros")
            return f.emit(f"load {type_name}, ptr {start}, align {align}")
        if not mask and not index.offsets:
            return self._load_strided(start, scalar, align, stride, width)
        if not mask:
            pointers = self._pointers(scalar, start, self.varying_part(index), width)
            return self._gather(pointers, scalar, align, width)
        # Lanes that are off read element 0, since gathering under a mask takes a branch for each.
        indices = vector(self.index_type, width)
        safe = f.select(mask.name, indices, self.as_vector(index), "zeroinitializer", mask.width)
        loaded = self._gather(self._pointers(scalar, buffer, safe, width), scalar, align, width)
        return f.select(mask.name, type_name, loaded, "zeroinitializer", mask.width)

    def _load_masked(self, start: str, scalar: str, align: int, stride: int, mask: Register) -> str:
        f, (wanted, width) = self.f, mask
        span = width * power_of_two_above(stride)
        if stride > 1:
            picks = [width if n % stride else min(n // stride, width) for n in range(span)]
            wanted = f.shuffle(vector("i1", width), wanted, "zeroinitializer", picks)
        whole = vector(scalar, span)
        args = f"ptr {start}", f"{vector('i1', span)} {wanted}", f"{whole} zeroinitializer"
        loaded = f.masked("load", whole, [whole, "ptr"], align, *args)
        lanes = range(0, width * stride, stride)
        return f.shuffle(whole, loaded, "poison", lanes) if stride > 1 else loaded

    def _gather(self, pointers: str, scalar: str, align: int, width: int) -> str:
        type_name, pointer_type = vector(scalar, width), vector("ptr", width)
        everywhere = f"{vector('i1', width)} {literal(1, 'i1', width)}"
        args = f"{pointer_type} {pointers}", everywhere, f"{type_name} poison"
        return self.f.masked("gather", type_name, [type_name, pointer_type], align, *args)

    def _load_strided(self, start: str, scalar: str, align: int, stride: int, width: int) -> str:
        f, type_name = self.f, vector(scalar, width)

        def at(offset: int, loaded: str = type_name) -> str:
            return f.emit(f"load {loaded}, ptr {f.advance(start, scalar, offset)}, align {align}")

        if stride == -1:
            return f.shuffle(type_name, at(1 - width), "poison", range(width - 1, -1, -1))
        step = abs(stride)
        span, half = (width - 1) * step + 1, width * power_of_two_above(step) // 2
        if 1 < step <= WIDEST_SHUFFLED_STRIDE and width > 2 and half <= span:
            # Two overlapping loads cover the span without reading past either end.
            picks = [n if n < half else n + 2 * half - span for n in range(0, span, step)]
            halves, low = vector(scalar, half), min((width - 1) * stride, 0)
            both = at(low, halves), at(low + span - half, halves)
            return f.shuffle(halves, *both, picks[:: stride // step])
        if width >= _FEWEST_COPIED_LANES:
            slot = f.stack_slot(width * align)
            self._copy_lanes(scalar, width, (start, stride), (slot, 1))
            return f.emit(f"load {type_name}, ptr {slot}, align 64")
        result = "poison"
        for lane, place in enumerate(self._lane_places(start, scalar, stride, width)):
            element = f.emit(f"load {scalar}, ptr {place}, align {align}")
            result = f.emit(f"insertelement {type_name} {result}, {scalar} {element}, i32 {lane}")
        return result

    def _lane_places(self, start: str, scalar: str, stride: int, width: int) -> Iterator[str]:
        """In a brief nest each is a step from the one before, so that other strides can share its
        template. That takes a tenth longer."""
        f = self.f
        if not self.is_brief:
            return (f.advance(start, scalar, lane * stride) for lane in range(width))
        steps = [f.size(stride)] * (width - 1)
        return itertools.accumulate(
            steps, lambda x, step: f.advance(x, scalar, step), initial=start
        )

    def _copy_lanes(
        self, scalar: str, count: int, source: tuple[str, int], target: tuple[str, int]
    ) -> None:
        """Each side is a pointer and a stride."""
        assert count % _COPIED_AT_ONCE == 0
        helper = self.f.unit.helper(
            f"copy_lanes_{scalar}",
            "void",
            "ptr %source, i64 %from, ptr %target, i64 %to, i64 %count",
            lambda g: _write_copy(g, scalar),
        )
        sides = ", ".join(f"ptr {start}, i64 {stride}" for start, stride in (source, target))
        self.f.do(f"call void {helper}({sides}, i64 {count})")

    def store(
        self,
        buffer: str,
        dtype: DType,
        index: Lanes,
        names: Sequence[str],
        mask: Register | None,
        fresh: Fresh | None = None,
    ) -> None:
        """Stores neighbours `names` where `mask` holds.

        Lanes outside `fresh` keep what this thread wrote.
        """
        f, scalar, width = self.f, _stored_type(dtype), index.width
        is_plain = width == 1 or (index.stride == len(names) and not index.offsets)
        if mask and mask.width == 1 and f.has_variables and is_plain and not fresh:
            # A branch on data would be mispredicted, so an unwanted store goes to a spare slot.
            spare = f.stack_slot(width * len(names) * dtype.itemsize)
            place = f.select(mask.name, "ptr", f.advance(buffer, scalar, index.base), spare, 1)
            self.store(place, dtype, index._replace(base="0"), names, None)
            return
        if mask and mask.width == 1:
            with f.when(mask.name):
                self.store(buffer, dtype, index, names, None, fresh)
            return
        type_name, masks, align = vector(scalar, width), vector("i1", width), dtype.itemsize
        if dtype is PRED:
            names = [f.emit(f"zext {masks} {name} to {type_name}") for name in names]
        start = f.advance(buffer, scalar, index.base)
        # Blending in the old lanes would stall on the store that it overlaps.
        is_masked = mask or (fresh and self._has_mask_registers and len(names) == 1)
        if width > 1 and index.stride == len(names) and not index.offsets and not is_masked:
            self._store_contiguous(start, scalar, align, names, width, fresh)
            return
        conditions = [each for each in (mask and mask.name, fresh and fresh.lanes) if each]
        if len(conditions) == 2:
            conditions = [f.emit(f"and {masks} {conditions[0]}, {conditions[1]}")]
        if conditions and index.stride == len(names) == 1 and not index.offsets:
            is_partial = f.any_lane(conditions[0], width, is_set=False)
            with f.when(is_partial):  # Some processors are slow at this even when all lanes are on.
                args = f"{type_name} {names[0]}", f"ptr {start}", f"{masks} {conditions[0]}"
                f.masked("store", "void", [type_name, "ptr"], align, *args)
            with f.when(f.emit(f"xor i1 {is_partial}, 1")):
                self._store_contiguous(start, scalar, align, names, width, None)
            return
        for number, name in enumerate(names):
            first = f.advance(start, scalar, number)
            if width == 1:
                f.do(f"store {scalar} {name}, ptr {first}, align {align}")
            elif conditions or index.offsets:
                pointer_type = vector("ptr", width)
                pointers = self._pointers(scalar, first, self.varying_part(index), width)
                condition = conditions[0] if conditions else literal(1, "i1", width)
                args = f"{type_name} {name}", f"{pointer_type} {pointers}", f"{masks} {condition}"
                f.masked("scatter", "void", [type_name, pointer_type], align, *args)
            elif width >= _FEWEST_COPIED_LANES:
                slot = f.stack_slot(width * align)
                f.do(f"store {type_name} {name}, ptr {slot}, align 64")
                self._copy_lanes(scalar, width, (slot, 1), (first, index.stride))
            else:
                for lane, place in enumerate(self._lane_places(first, scalar, index.stride, width)):
                    element = f.emit(f"extractelement {type_name} {name}, i32 {lane}")
                    f.do(f"store {scalar} {element}, ptr {place}, align {align}")

    def _store_contiguous(
        self,
        start: str,
        scalar: str,
        align: int,
        names: Sequence[str],
        width: int,
        fresh: Fresh | None,
    ) -> None:
        f, name, count = self.f, names[0], width * len(names)
        type_name = vector(scalar, count)
        zipped = [lane + part * width for lane in range(width) for part in range(len(names))]
        parts, length = list(names), width
        while len(parts) > 2:
            parts += ["poison"] * (len(parts) % 2)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [f.shuffle(vector(scalar, length), *pair, range(2 * length)) for pair in pairs]
            length *= 2
        if len(parts) == 2:
            name = f.shuffle(vector(scalar, length), parts[0], parts[1], zipped)

        def blended() -> list[str]:
            assert fresh is not None
            is_new = f.shuffle(
                vector("i1", width), fresh.lanes, "poison", [n % width for n in zipped]
            )
            old = f.emit(f"load {type_name}, ptr {start}, align {align}")
            return [f.select(is_new, type_name, name, old, count)]

        stored = f.replace_when(fresh.is_partial, type_name, [name], blended)[0] if fresh else name
        f.do(f"store {type_name} {stored}, ptr {start}, align {align}")

    def transposed_tile(self, buffer: str, dtype: DType, base: str, stride: int) -> str:
        """Copies a square of whole cache lines to the stack, transposed. Returns where it is."""
        f, scalar, side = self.f, f"i{8 * dtype.itemsize}", tile_side(dtype)
        tile = f.stack_slot(side * CACHE_LINE)
        helper = f.unit.helper(
            f"transpose_{scalar}",
            "void",
            "ptr %source, i64 %stride, ptr %tile",
            lambda g: _write_transpose(g, dtype),
        )
        f.do(f"call void {helper}(ptr {f.advance(buffer, scalar, base)}, i64 {stride}, ptr {tile})")
        return tile


def _write_copy(f: Function, scalar: str) -> None:
    with f.loop(0, "%count", _COPIED_AT_ONCE) as lanes:
        for n in range(_COPIED_AT_ONCE):
            lane = f.emit(f"add i64 {lanes.counter}, {n}")
            source = f.advance("%source", scalar, f.emit(f"mul i64 {lane}, %from"))
            target = f.advance("%target", scalar, f.emit(f"mul i64 {lane}, %to"))
            f.do(f"store {scalar} {f.emit(f'load {scalar}, ptr {source}')}, ptr {target}")
    f.do("ret void")


def _write_transpose(f: Function, dtype: DType) -> None:
    """Rows are paired while loading, so that every shuffle stays within a 16-byte half."""
    scalar = {1: "i8", 2: "i16", 4: "float", 8: "double"}[dtype.itemsize]
    side = tile_side(dtype)
    count = 16 // dtype.itemsize
    half, whole = vector(scalar, count), vector(scalar, 2 * count)
    with f.loop(0, side, 2 * count) as rows:
        first = f.advance("%source", scalar, f.emit(f"mul i64 {rows.counter}, %stride"))
        starts = [
            f.advance(first, scalar, f.emit(f"mul i64 {n}, %stride")) for n in range(2 * count)
        ]
        target = f.advance("%tile", scalar, rows.counter)
        with f.loop(0, side, count) as columns:
            column = columns.counter
            pieces = [
                f.emit(f"load {half}, ptr {f.advance(start, scalar, column)}, align 1")
                for start in starts
            ]
            vectors = [
                f.shuffle(half, pieces[n], pieces[n + count], range(2 * count))
                for n in range(count)
            ]
            for _ in range(count.bit_length() - 1):
                vectors = [
                    f.shuffle(whole, vectors[n], vectors[n + count // 2], _zipped(count, upper))
                    for n in range(count // 2)
                    for upper in (0, 1)
                ]
            corner = f.advance(target, scalar, f.emit(f"mul i64 {column}, {side}"))
            for n, name in enumerate(vectors):
                place = f.advance(corner, scalar, n * side)
                f.do(f"store {whole} {name}, ptr {place}, align 32")
    f.do("ret void")


def _zipped(count: int, upper: int) -> list[int]:
    lanes = range(upper * count // 2, (upper + 1) * count // 2)
    return [half + lane + side for half in (0, count) for lane in lanes for side in (0, 2 * count)]
