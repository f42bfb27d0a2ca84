"""AVX-512 instructions that LLVM does not choose by itself."""

from collections.abc import Callable, Sequence

from jax_kiln.codegen.llvm.writer import Function, lane_numbers, literal, scalar_type, vector
from jax_kiln.hlo.dtypes import F32, DType, integer

_CURRENT_ROUNDING = "i32 4"
_RANGE_CONTROLS = {"min": 4, "max": 5}  # The sign is that of the comparison's winner.


def _in_registers(
    f: Function, dtype: DType, args: Sequence[str], width: int, one: Callable[..., str]
) -> str:
    """Applies `one` to whole registers, and joins its results."""
    scalar, lanes = scalar_type(dtype), 64 // dtype.itemsize
    if width == 1:
        type_name = vector(scalar, lanes)
        result = one(
            *(f.emit(f"insertelement {type_name} poison, {scalar} {x}, i32 0") for x in args)
        )
        return f.emit(f"extractelement {type_name} {result}, i32 0")
    if width == lanes:
        return one(*args)
    parts = []
    for start in range(0, width, lanes):
        picks = [min(n, width) for n in range(start, start + lanes)]
        parts.append(one(*(f.shuffle(vector(scalar, width), x, "poison", picks) for x in args)))
    while len(parts) > 1:
        parts += ["poison"] * (len(parts) % 2)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [f.shuffle(vector(scalar, lanes), *pair, range(2 * lanes)) for pair in pairs]
        lanes *= 2
    if width < lanes:
        return f.shuffle(vector(scalar, lanes), parts[0], "poison", range(width))
    return parts[0]


def _call(f: Function, name: str, dtype: DType, x: str, y: str, *controls: str) -> str:
    lanes = 64 // dtype.itemsize
    type_name = vector(scalar_type(dtype), lanes)
    name = f"llvm.x86.avx512.mask.{name}.{'ps' if dtype is F32 else 'pd'}.512"
    unmasked = f"{type_name} poison", f"i{lanes} -1", _CURRENT_ROUNDING
    return f.call(type_name, name, f"{type_name} {x}", f"{type_name} {y}", *controls, *unmasked)


def scale(f: Function, dtype: DType, args: Sequence[str], width: int) -> str:
    return _in_registers(f, dtype, args, width, lambda x, y: _call(f, "scalef", dtype, x, y))


def extreme(f: Function, opcode: str, dtype: DType, args: Sequence[str], width: int) -> str:
    """`vrange` orders the two zeros, which leaves only NaN to see to."""
    scalar, control = scalar_type(dtype), f"i32 {_RANGE_CONTROLS[opcode]}"
    type_name = vector(scalar, width)
    winner = _in_registers(
        f, dtype, args, width, lambda x, y: _call(f, "range", dtype, x, y, control)
    )
    is_nan = f.emit(f"fcmp uno {type_name} {args[0]}, {args[1]}")
    return f.select(is_nan, type_name, literal(float("nan"), scalar, width), winner, width)


def look_up(
    f: Function, dtype: DType, table: str, size: int, places: str, index_type: str, width: int
) -> str:
    """Gathers from a table by permuting two registers at a time. Higher bits choose among those."""
    whole, lanes = integer(8 * dtype.itemsize, signed=True), 64 // dtype.itemsize
    scalar = scalar_type(whole)
    type_name, flags = vector(scalar, lanes), vector("i1", lanes)

    def register(first: int) -> str:
        if first >= size:
            return f"{type_name} zeroinitializer"
        wanted = lane_numbers([int(first + lane < size) for lane in range(lanes)], "i1")
        start = f"ptr {f.advance(table, scalar, first)}"
        args = start, f"{flags} {wanted}", f"{type_name} zeroinitializer"
        return (
            f"{type_name} {f.masked('load', type_name, [type_name, 'ptr'], dtype.itemsize, *args)}"
        )

    pairs = [(register(first), register(first + lanes)) for first in range(0, size, 2 * lanes)]
    name = f"llvm.x86.avx512.vpermi2var.{'d' if dtype.itemsize == 4 else 'q'}.512"

    def one(at: str) -> str:
        found = [f.call(type_name, name, x, f"{type_name} {at}", y) for x, y in pairs]
        bit = 2 * lanes
        while len(found) > 1:
            tested = f.emit(f"and {type_name} {at}, {literal(bit, scalar, lanes)}")
            is_low = f.emit(f"icmp eq {type_name} {tested}, zeroinitializer")
            halves = zip(found[::2], found[1::2], strict=False)
            chosen = [f.select(is_low, type_name, low, high, lanes) for low, high in halves]
            found, bit = chosen + found[2 * len(chosen) :], 2 * bit
        return found[0]

    if index_type != scalar:
        resize = "sext" if scalar == "i64" else "trunc"
        places = f.emit(f"{resize} {vector(index_type, width)} {places} to {vector(scalar, width)}")
    found = _in_registers(f, whole, [places], width, one)
    return f.emit(f"bitcast {vector(scalar, width)} {found} to {vector(scalar_type(dtype), width)}")
