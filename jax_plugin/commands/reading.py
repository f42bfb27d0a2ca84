"""Opens any file that the command takes, by what is in it and not by its name."""

import dataclasses
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from jax_kiln import protos
from jax_kiln.commands import parsing
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.formats import literals, mlir, snapshots
from jax_kiln.hlo.formats.reading import LARGEST_PROGRAM, read_module
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.shape import Shape
from jax_kiln.runtime.blueprints import Blueprint
from jax_kiln.runtime.loading import envelope
from jax_kiln.support.errors import DataLoss, InvalidArgument

_HEAD_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_PICKLE, _ZLIB, _ZSTANDARD = b"\x80", b"\x78\x9c", b"\x28\xb5\x2f\xfd"


@dataclasses.dataclass
class Contents:
    kind: str
    code: bytes = b""
    form: str = ""
    """Of the program's `code`, if there is a program."""
    arguments: list[Array] | None = None
    results: list[Array] | None = None
    """A snapshot's, or a literal's own arrays."""
    executable: bytes = b""
    stored_blueprint: Blueprint | None = None
    elided: str = ""
    """Which constants the file lacks, if any. `code` has made-up ones in their place."""

    def program(self) -> tuple[bytes, str]:
        if not self.form:
            raise InvalidArgument(f"This needs a program, and the file is {self.kind}.")
        return self.code, self.form

    def blueprint(self) -> Blueprint:
        return self.stored_blueprint or Blueprint(*self.program())

    def module(self) -> Module:
        return read_module(*self.program())


def _whole(file: io.BufferedIOBase | BinaryIO) -> bytes:
    """In chunks, since a read allocates all that it is asked for."""
    data = io.BytesIO()
    size = os.fstat(file.fileno()).st_size if isinstance(file, io.BufferedReader) else 0
    while max(size, data.tell()) <= LARGEST_PROGRAM:
        if not data.write(file.read(_CHUNK_BYTES)):
            return data.getvalue()
    raise InvalidArgument("The file is larger than 2 GiB, as only a snapshot or an array may be.")


def _npy(file: BinaryIO) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # NumPy's parser raises whatever Python's own does.
        raise DataLoss(f"The .npy file cannot be read: {error}") from None
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype not in dtypes.BY_NUMPY:
        raise InvalidArgument(f"kiln has no type for NumPy's {array.dtype}.")
    return array


def _proto(file: BinaryIO, head: bytes) -> Contents:
    """Each of these messages has the next as its first field, and a module has its name there."""
    start = re.match(rb"(?:\n[\x80-\xff]*[\x00-\x7f]){1,3}", head)
    depth = len(re.findall(rb"\n[\x80-\xff]*[\x00-\x7f]", start[0])) if start else 0
    if not start:
        raise InvalidArgument(parsing.UNKNOWN)
    if depth == 1 and head[start.end() :].startswith(b"\x10"):
        return Contents("a literal", results=snapshots.read_literal(file))
    if depth == 3:
        module, arguments, results = snapshots.read_snapshot(file)
        return Contents("a snapshot", module.SerializeToString(), "hlo", arguments, results)
    if depth == 1:
        return Contents("an HloModuleProto", _whole(file), "hlo")
    try:
        module = protos.HloProto.FromString(_whole(file)).hlo_module
    except DecodeError as error:
        raise DataLoss(f"The HloProto is damaged: {error}") from None
    return Contents("an HloProto", module.SerializeToString(), "hlo")


def _executable(data: bytes) -> Contents:
    blueprint = Blueprint.of(envelope.unseal(data))
    code = bytes(blueprint.code)
    return Contents(
        "an executable", code, blueprint.form, executable=data, stored_blueprint=blueprint
    )


def _from_jax(file: BinaryIO, head: bytes) -> bytes | None:
    """An executable in the wrapping of `serialize_executable`, or of JAX's compilation cache."""
    if head.startswith(_ZSTANDARD):
        from jax._src.compilation_cache import decompress_executable

        try:
            return envelope.find(decompress_executable(_whole(file)))
        except Exception as error:  # Each library for it has errors of its own.
            raise DataLoss(f"The file is Zstandard, and cannot be expanded: {error}") from None
    if head.startswith(_ZLIB):
        try:
            return envelope.find(zlib.decompressobj().decompress(_whole(file), LARGEST_PROGRAM))
        except zlib.error as error:
            raise DataLoss(f"The compressed file is damaged: {error}") from None
    return envelope.find(_whole(file)) if head.startswith(_PICKLE) or envelope.find(head) else None


def _contents(file: BinaryIO) -> Contents:
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if not head:
        raise InvalidArgument("The file is empty.")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return _contents(io.BytesIO(_whole(file).decode("utf-16", "replace").encode()))
    if envelope.is_envelope(head):
        return _executable(_whole(file))
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return Contents("a literal", results=[_npy(file)])
    if literals.is_text(head.decode("utf-8-sig", "replace")):
        array = literals.parse_text(_whole(file).decode(errors="replace"))
        return Contents("a literal", results=[array])
    is_binary = re.search(rb"[\x00-\x08\x0e-\x1f]", head) and not mlir.is_bytecode(head)
    if is_binary and (stored := _from_jax(file, head)):
        return _executable(stored)
    file.seek(0)
    if is_binary and head.startswith(b"\n"):
        return _proto(file, head)
    kind, code, form, elided = parsing.parse(_whole(file))
    return Contents(kind, code, form, elided=elided)


def read(path: Path, needs_constants: bool = False) -> Contents:
    """Elided constants are made up, with a warning, unless the caller `needs_constants`."""
    with path.open("rb") as opened:
        file: BinaryIO = opened if opened.seekable() else io.BytesIO(_whole(opened))
        is_compressed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            if is_compressed:
                file = io.BytesIO(_whole(gzip.GzipFile(fileobj=file)))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataLoss(f"The compressed file is damaged: {error}") from None
        contents = _contents(file)
    if contents.elided and needs_constants:
        raise InvalidArgument(f"{contents.elided} Save it again with its large constants.")
    if contents.elided:
        warning = "Made-up numbers take their place, so results mean nothing."
        print(f"kiln: {contents.elided} {warning}", file=sys.stderr)
    return contents


def arguments_for(
    contents: Contents, paths: Sequence[Path], shapes: Sequence[Shape]
) -> list[Array]:
    from jax_kiln.runtime.tuning.timing import made_up_arguments

    given = [array for path in paths for array in _arrays(path)] if paths else contents.arguments
    if given is None:
        return made_up_arguments(shapes)
    remaining = iter(given)  # Files have nothing for a token.
    listed = [next(remaining, None) if x.is_array else np.zeros((), x.dtype.numpy) for x in shapes]
    return [x for x in (*listed, *remaining) if x is not None]


def _arrays(path: Path) -> list[Array]:
    contents = read(path)
    if contents.form or contents.results is None:
        raise InvalidArgument(f"An argument must be a literal, and {path} is {contents.kind}.")
    return contents.results


def find_jaxs_handlers() -> None:
    """Lets programs call LAPACK, and whatever else JAX has for its `cpu` platform."""
    from jax_kiln.runtime.calls import ffi_registry

    def find(name: str, is_for_gpu: bool) -> ffi_registry.Target | None:
        import jax

        from jax_kiln.gates import ffi_targets

        jax.devices("cpu")
        return ffi_targets.find(name, is_for_gpu)

    ffi_registry.finders.append(find)
