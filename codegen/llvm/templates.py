"""Takes the sizes and the kernels' names out of LLVM IR, so that other sizes share its object.

Each size becomes a load from a table in the object, which x86 folds into the instruction that uses
it. Filling in the table gives code that computes exactly what the original text does.
"""

import hashlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from jax_kiln.codegen.llvm.machine_code import HAS_VARIABLES
from jax_kiln.codegen.size_limits import LARGEST, LARGEST_COUNT, SHORTEST
from jax_kiln.support.errors import bug
from jax_kiln.support.integers import round_up

# Those of kernels and of most routines. A stand-in is as long, so that nothing in an object moves.
_NAME = re.compile(r"(?<=@)(?!llvm\.)\w{24,}")
_STAND_IN = re.compile(rb"kiln_stand_in_+(\d{8})")
# An operand that is an index, a limit that indices are clamped to or wrapped by, or the count that
# a mean or a variance divides by.
_INDEX = re.compile(r"i64 (?:[%\w.]+, )?(?P<number>-?\d+)(?=[,)\n])")
_LIMIT = re.compile(
    r"(?:@llvm\.smin\.\w*i32\([^,]+ %[\w.]+, (?:i32|<\d+ x i32>)|= add [^%\n]*i32>? %[\w.]+,) "
    r"(?P<operand>(?P<splat>splat \(i32 )?(?P<number>\d+)(?(splat)\)))"
)
_COUNT = re.compile(
    r"= (?:fdiv (?:float|<\d+ x float>) %[\w.]+,|fsub float) "
    r"(?P<operand>(?P<splat>splat \(float )?0x(?P<number>4\w{15})(?(splat)\)))"
)
_LINE = re.compile(
    r"  (?:(?P<name>%v\d+) = (?P<kind>icmp slt i64 %loop\d+\.next|icmp|mul|add|sub|select|udiv|urem"
    r"|getelementptr(?! ptr,)|call i64 @llvm\.[su]m(?:in|ax))|call void [%@](?!llvm))[^<\n]*\n"
)
_VECTOR = re.compile(r"<(\d+) x ")
_PREAMBLE = re.compile(r"^entry:\n(?:  .*\n)*", re.MULTILINE)
_SLOT = re.compile(r"(?<= = alloca \[)\d+(?= x i8\])")
_ACCESSED = re.compile(r", ptr (%v\d+)(?=, align|\n)")
_CALL = re.compile(r"call void [%@](?!llvm).*")
_OFFSETS = ("add", "sub", "getelementptr")
_MOST_OFFSETS = 4  # A literal offset is part of an address. One that is loaded takes a register.
_LINE_BYTES, _SLOT_BYTES = 64, 1024


def kernel_name(key: bytes) -> str:
    return f"k{key[:16].hex()}"


def _marks(count: int) -> bytes:
    """What a template's table holds, so that it can be found."""
    return hashlib.shake_128(b"kiln's sizes").digest(8 * count)


class Template(NamedTuple):
    text: str
    names: list[str]
    sizes: list[int]

    def filled_in(self, code: bytes) -> bytes:
        """`code` is the object that `text` compiles to."""
        code = _STAND_IN.sub(lambda found: self.names[int(found[1])].encode(), code)
        if not self.sizes:
            return code
        before, *after = code.split(_marks(len(self.sizes)))
        if len(after) != 1:
            raise bug("an object does not have exactly one table of sizes")
        return before + struct.pack(f"<{len(self.sizes)}q", *self.sizes) + after[0]


class _Size(NamedTuple):
    start: int
    end: int
    """Of the operand in the text."""
    bits: int
    scalar: str = "i64"
    is_splat: bool = False


def _is_size(kind: str | None, number: int, is_once_a_task: bool) -> bool:
    """`kind` is None for a routine's argument. Like a loop's bound or limit, it gains nothing from
    being literal. Elsewhere short axes, shifts and divisors do."""
    if is_once_a_task or not kind or kind.endswith((".next", "smin")):
        return abs(number) <= LARGEST and (number != 1 or kind not in ("add", "sub", "mul"))
    if kind in ("udiv", "urem") or (kind == "mul" and number.bit_count() == 1):
        return False
    return SHORTEST <= number <= LARGEST


def _indices(text: str) -> list[_Size]:
    """An element's place is best known in advance, so offsets that are accessed stay."""
    preambles = [x.span() for x in _PREAMBLE.finditer(text) if "%task" in x[0]]
    found = list[tuple[re.Match[str], _Size]]()
    for operand in _INDEX.finditer(text):
        (start, end), number = operand.span("number"), int(operand["number"])
        if number and (line := _LINE.match(text, text.rfind("\n", 0, start) + 1)):
            is_once = any(first <= start < last for first, last in preambles)
            if _is_size(line["kind"], number, is_once):
                found.append((line, _Size(start, end, number)))
    accessed = set(_ACCESSED.findall(text))
    passed = set(re.findall(r"%v\d+", "".join(_CALL.findall(text))))
    held = {line["name"] for line, _ in found if line["kind"] in _OFFSETS} - accessed - passed
    literal = accessed | held if len(held) > _MOST_OFFSETS else accessed
    return [size for line, size in found if line["name"] not in literal]


def _limits_and_counts(text: str) -> Iterator[_Size]:
    for x in _LIMIT.finditer(text):
        if SHORTEST <= int(x["number"]) <= LARGEST_COUNT:
            yield _Size(*x.span("operand"), int(x["number"]), "i32", bool(x["splat"]))
    for x in _COUNT.finditer(text):
        (count,) = struct.unpack(">d", bytes.fromhex(x["number"]))
        if count.is_integer() and SHORTEST <= count <= LARGEST_COUNT:
            bits = int.from_bytes(struct.pack("<f", count), "little")
            yield _Size(*x.span("operand"), bits, "float", bool(x["splat"]))


def _load(size: _Size, number: int, line: str) -> str:
    """Lines that define `%size{number}`, for an operand of `line`."""
    name, scalar = f"%size{number}", size.scalar
    place = f"getelementptr (i64, ptr @sizes, i64 {number})"
    load = f"load {scalar}, ptr {place}, !invariant.load !{{}}"
    if not size.is_splat:
        return f"  {name} = {load}\n"
    one, picks = f"<1 x {scalar}>", f"<{_VECTOR.findall(line)[0]} x i32> zeroinitializer"
    return (
        f"  {name}.bits = {load}\n"
        f"  {name}.one = insertelement {one} poison, {scalar} {name}.bits, i32 0\n"
        f"  {name} = shufflevector {one} {name}.one, {one} poison, {picks}\n"
    )


def _slot_bytes(nbytes: int) -> int:
    return round_up(nbytes, _LINE_BYTES if nbytes <= _LINE_BYTES else _SLOT_BYTES)


def _without_sizes(text: str) -> tuple[str, list[int]]:
    text = _SLOT.sub(lambda x: str(_slot_bytes(int(x[0]))), text) + "\n"
    if not (sizes := sorted([*_indices(text), *_limits_and_counts(text)])):
        return text, []
    edits = list[tuple[int, int, str]]()
    for number, size in enumerate(sizes):
        line = text.rfind("\n", 0, size.start) + 1
        edits.append((line, line, _load(size, number, text[line : size.start])))
        edits.append((size.start, size.end, f"%size{number}"))
    pieces, done = list[str](), 0
    for start, end, new in sorted(edits):
        pieces += text[done:start], new
        done = end
    table = f'[{8 * len(sizes)} x i8] c"\\{_marks(len(sizes)).hex(chr(92))}"'
    pieces += text[done:], f"@sizes = private externally_initialized constant {table}, align 8\n"
    return "".join(pieces), [each.bits for each in sizes]


def template_of(text: str) -> Template:
    """A fused loop keeps its sizes, since it has no register to spare."""
    names = dict[str, str]()

    def stand_in(name: re.Match[str]) -> str:
        return names.setdefault(name[0], f"{'kiln_stand_in':_<{len(name[0]) - 8}}{len(names):08}")

    text = _NAME.sub(stand_in, text)
    text, sizes = (text, []) if HAS_VARIABLES in text else _without_sizes(text)
    return Template(text, list(names), sizes)
