"""Digests of a program as it arrives, made without reading it into a module."""

import contextlib
import functools
import hashlib
import types

from jax_kiln.hlo.formats import bytecode
from jax_kiln.hlo.formats.bytecode import Code, SplitBytecode, UnsentBytecode
from jax_kiln.hlo.literal import DATA_BYTES, Array


def _digest_without_locations(code: bytes) -> bytes:
    """Bytecode that is not valid is left for its reader to judge."""
    from jaxlib.mlir import ir, passmanager  # Workers get digests, and need not load jaxlib.

    from jax_kiln.hlo.formats.mlir_context import context

    with contextlib.suppress(ir.MLIRError, ValueError), context(len(code)):
        module, digest = ir.Module.parse(code), hashlib.sha256(b"stripped")
        strip = passmanager.PassManager.parse("builtin.module(strip-debuginfo)")
        strip.enable_verifier(False)
        strip.run(module.operation)
        module.operation.write_bytecode(types.SimpleNamespace(write=digest.update))
        return digest.digest()
    return hashlib.sha256(code).digest()


def _place(data: Array) -> tuple[int, int]:
    return data.ctypes.data, len(data)


class Digests:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._large = code.constants if isinstance(code, SplitBytecode) else []
        self._of_large = {_place(x): hashlib.sha256(x.data).digest() for x in self._large}

    @functools.cached_property
    def _rest(self) -> bytes:
        return self._code.skeleton if isinstance(self._code, SplitBytecode) else bytes(self._code)

    def of_constant(self, data: Array) -> bytes:
        return self._of_large.get(_place(data)) or hashlib.sha256(data.data).digest()

    @functools.cached_property
    def program(self) -> str:
        """Of all that it computes. What JAX sends has the same one wherever its lines are."""
        if isinstance(self._code, UnsentBytecode):
            return self._code.digest
        is_portable = bytecode.is_portable(self._rest)
        rest = _digest_without_locations(self._rest) if is_portable else self._rest
        digest = hashlib.sha256(rest)
        digest.update(b"".join(self._of_large.values()))
        return digest.hexdigest()

    @functools.cached_property
    def data(self) -> dict[bytes, Array]:
        """The bytes of its constants above `DATA_BYTES`, by their digests. Text shows none."""
        others = (
            bytecode.tensors(self._rest, DATA_BYTES) if bytecode.is_portable(self._rest) else []
        )
        return {self.of_constant(each): each for each in (*self._large, *others)}
