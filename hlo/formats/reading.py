"""Reads a program in any form."""

import io
import math
import re

import numpy as np

from jax_kiln.hlo.devices import Devices
from jax_kiln.hlo.formats import mlir, stablehlo
from jax_kiln.hlo.formats.bytecode import Code, SplitBytecode
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.verifier import verify, verify_aliases
from jax_kiln.support.errors import InvalidArgument

LARGEST_PROGRAM = 2 << 30
DEEPEST_NESTING = 200

_BRACKETS = np.array([(byte in b"([{") - (byte in b")]}") for byte in range(256)], np.int8)


def without_strings_and_comments(code: bytes) -> bytes:
    from jax_kiln.hlo.formats import text

    return re.sub(text.STRING_OR_COMMENT.encode(), b" ", code)


def _check_nesting(code: bytes) -> None:
    """jaxlib's parsers recurse, until the stack overflows."""
    steps = _BRACKETS[np.frombuffer(without_strings_and_comments(code), np.uint8)]
    if np.cumsum(steps[steps != 0], dtype=np.int32).max(initial=0) > DEEPEST_NESTING:
        raise InvalidArgument(f"The program's brackets nest more than {DEEPEST_NESTING} deep.")


def _read(code: Code, form: str, devices: Devices | None, with_callers: bool) -> Module:
    code = code if isinstance(code, SplitBytecode) else bytes(code)
    if form == "mlir" and (isinstance(code, SplitBytecode) or mlir.is_bytecode(code)):
        return stablehlo.read(code, devices, with_callers=with_callers)
    from jax_kiln.hlo.formats import proto_reader, text

    code = bytes(code)
    device_count = math.prod(devices or ())
    if form == "hlo":
        return proto_reader.read(code, device_count)
    if form not in ("mlir", "hlo_text"):
        raise InvalidArgument(f"kiln reads mlir, hlo and hlo_text programs, not {form!r}.")
    _check_nesting(code)
    if form == "mlir":
        return stablehlo.read(code, devices, with_callers=with_callers)
    return text.parse(code.decode("utf-8-sig", errors="replace"), device_count)


def read_module(
    code: Code, form: str, devices: Devices | None = None, with_callers: bool = False
) -> Module:
    """Reads and verifies `mlir` (StableHLO text or bytecode), `hlo` (a proto) or `hlo_text`.

    Finding the user's line behind each op of a library's takes time, and needs `with_callers`.
    """
    try:
        module = _read(code, form, devices, with_callers)
        if devices:
            module.replicas, module.partitions = devices
        # MLIR has verified its operations, and each instruction's shape came from its rule.
        (verify_aliases if form == "mlir" else verify)(module)
    except RecursionError:
        raise InvalidArgument("The program's calls or tuples nest too deeply.") from None
    return module


def with_made_up_constants(code: bytes, form: str) -> tuple[bytes, str]:
    """A program whose constants are elided, with made-up elements in them, and its new form."""
    from jax_kiln.hlo.formats import proto_writer, text

    if form == "mlir":
        mlir.parse_module(code, makes_up=True).operation.write_bytecode(file := io.BytesIO())
        return file.getvalue(), form
    module = text.parse(code.decode("utf-8-sig", errors="replace"), makes_up=True)
    return proto_writer.to_proto(module).SerializeToString(deterministic=True), "hlo"


def lasting_form(code: bytes, form: str) -> tuple[bytes, str]:
    """The same program in a form that later releases of JAX are bound to read, as text is not."""
    from jax_kiln.hlo.formats import proto_writer

    if form == "mlir":
        return mlir.portable_artifact(code), form
    if form == "hlo_text":
        proto = proto_writer.to_proto(read_module(code, form))
        return proto.SerializeToString(deterministic=True), "hlo"
    return code, form
