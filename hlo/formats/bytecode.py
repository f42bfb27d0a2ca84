"""MLIR bytecode with its large constants set aside, so that each is in memory only once.

MLIR's bindings would copy a constant three times while reading it. They get a skeleton instead,
in which a short string stands for each. "MLIR Bytecode Format", in MLIR's manual, has the layout.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_kiln.hlo.literal import LARGE_BYTES, Array, aligned_copy

MAGIC = b"ML\xefR"
STAND_IN = "kiln.constant."

_VERSION = 6
_ATTRIBUTES, _ATTRIBUTE_SIZES, _IS_ALIGNED = 2, 3, 0x80  # Sections, and a flag on their numbers.
_VHLO_TENSOR = 15


@dataclasses.dataclass
class SplitBytecode:
    skeleton: bytes
    constants: list[Array]
    """Their raw bytes. The skeleton has the string `STAND_IN` and a number for each."""
    between: list[bytes]
    """What the original has before, between and after them."""

    def pieces(self) -> Iterator[Any]:
        for before, constant in zip(self.between, self.constants, strict=False):
            yield from (before, constant.data)
        yield self.between[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces())


@dataclasses.dataclass
class UnsentBytecode:
    """A module as JAX made it. Its bytes are the portable artifact that jaxlib would have sent."""

    native: bytes
    version: str
    digest: str
    """The artifact's, as `Digests` has it."""

    def __bytes__(self) -> bytes:
        from jaxlib import _jax

        return bytes(_jax.mlir.serialize_portable_artifact(self.native, self.version, True))


class _Cursor:
    def __init__(self, code: memoryview, place: int) -> None:
        self.code, self.place = code, place

    def number(self) -> int:
        """The trailing zeros of its first byte count the bytes that follow."""
        first = self.code[self.place]
        length = (first & -first).bit_length() or 9
        self.place += length
        word = int.from_bytes(self.code[self.place - length : self.place], "little")
        return word >> min(length, 8)


def _number(value: int) -> bytes:
    return b"\0" + value.to_bytes(8, "little") if value > 127 else bytes([2 * value + 1])


class _Section(NamedTuple):
    start: int
    """Of its header."""
    body: int
    end: int


def _sections(code: memoryview) -> dict[int, _Section]:
    cursor, sections = _Cursor(code, len(MAGIC)), {}
    if cursor.number() != _VERSION:
        raise ValueError("an unknown version")
    cursor.place += bytes(code[cursor.place : cursor.place + 256]).index(0) + 1  # The producer.
    while (start := cursor.place) < len(code):
        cursor.place += 1
        length = cursor.number()
        if code[start] & _IS_ALIGNED:
            raise ValueError("a section that cannot move")
        sections[code[start]] = _Section(start, cursor.place, cursor.place + length)
        cursor.place += length
    return sections


def _tensor_data(code: memoryview, start: int, end: int) -> int | None:
    """Where its elements begin, if this entry is a tensor: a kind, a type, and counted bytes."""
    cursor = _Cursor(code, start)
    kind, _, length = (cursor.number() for _ in range(3))
    return cursor.place if kind == _VHLO_TENSOR and cursor.place + length == end else None


def _entries(
    code: memoryview, sections: dict[int, _Section], sizes: list[int]
) -> Iterator[tuple[int, int, bool]]:
    """Each attribute's and type's start, end, and whether it is binary. The numbers that stand
    before and between their sizes are added to `sizes`."""
    cursor, start = _Cursor(code, sections[_ATTRIBUTE_SIZES].body), sections[_ATTRIBUTES].body
    sizes += cursor.number(), cursor.number()
    while cursor.place < sections[_ATTRIBUTE_SIZES].end:
        sizes += cursor.number(), cursor.number()  # A dialect, and how many entries it has.
        for _ in range(sizes[-1]):
            length, is_binary = divmod(cursor.number(), 2)
            yield start, start + length, bool(is_binary)
            start += length


def portable_version(code: bytes) -> str:
    """The version of StableHLO that a portable artifact is for. Any other code has none."""
    producer = code[:64].partition(b"StableHLO_v")[2].partition(b"\0")[0]
    return producer.decode(errors="replace") if code.startswith(MAGIC) else ""


def is_portable(code: bytes) -> bool:
    return bool(portable_version(code))


def tensors(code: bytes, fewest_bytes: int) -> list[Array]:
    """The raw bytes of a portable artifact's longer constants, where they are."""
    view, found = memoryview(code), []
    with contextlib.suppress(LookupError, ValueError):
        for start, end, is_binary in _entries(view, _sections(view), []):
            if (
                is_binary
                and end - start > fewest_bytes
                and (data := _tensor_data(view, start, end))
            ):
                found.append(np.frombuffer(view[data:end], np.uint8))
    return found


def _split(code: memoryview) -> SplitBytecode:
    sections, sizes, entries, spans = _sections(code), list[int](), [], list[tuple[int, int]]()
    for start, end, is_binary in _entries(code, sections, sizes):
        entry = code[start:end]
        if is_binary and len(entry) > LARGE_BYTES and (data := _tensor_data(code, start, end)):
            text = f'#vhlo.string_v1<"{STAND_IN}{len(spans)}">\0'
            entry, is_binary = memoryview(text.encode()), False
            spans.append((data, end))
        sizes.append(2 * len(entry) + is_binary)
        entries.append(entry)
    if not spans:
        raise ValueError("no large constant")
    bodies: dict[int, Any] = {n: code[each.body : each.end] for n, each in sections.items()}
    bodies |= {_ATTRIBUTES: b"".join(entries), _ATTRIBUTE_SIZES: b"".join(map(_number, sizes))}
    parts = (x for n, body in bodies.items() for x in (bytes([n]), _number(len(body)), body))
    skeleton = b"".join([code[: min(each.start for each in sections.values())], *parts])
    constants = [aligned_copy(np.frombuffer(code[slice(*span)], np.uint8)) for span in spans]
    edges = [0, *(edge for span in spans for edge in span), len(code)]
    between = [bytes(code[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    return SplitBytecode(skeleton, constants, between)


def copy_of(code: memoryview) -> bytes | SplitBytecode:
    """Whatever is not bytecode that kiln knows is left whole, for its reader to judge."""
    if len(code) > LARGE_BYTES and code[: len(MAGIC)] == MAGIC:
        try:
            return _split(code)
        except (LookupError, ValueError):
            pass
    return bytes(code)


Code = bytes | SplitBytecode | UnsentBytecode
"""A program in any form."""
