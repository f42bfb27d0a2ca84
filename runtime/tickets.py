"""Names for stored programs, by which a client can load one without sending it.

For a small program, most of the wait is jaxlib's making a portable artifact of it. A ticket stands
in for a serialized executable, and is followed by the program's bytecode as the client has it.
"""

import contextlib
import threading
from collections.abc import Iterator

from jax_kiln.hlo.formats import bytecode
from jax_kiln.runtime.blueprints import Blueprint

_MAGIC = b"kiln ticket "

_per_thread = threading.local()


@contextlib.contextmanager
def asking() -> Iterator[None]:
    """Within this, serializing an executable on this thread gives its ticket."""
    _per_thread.is_asking = True
    try:
        yield
    finally:
        _per_thread.is_asking = False


def is_asked_for() -> bool:
    return getattr(_per_thread, "is_asking", False)


def issue(blueprint: Blueprint) -> bytes:
    """It is empty unless the program came as one portable artifact."""
    version = isinstance(blueprint.code, bytes) and bytecode.portable_version(blueprint.code)
    return _MAGIC + f"{blueprint.digests.program} {version} ".encode() if version else b""


def is_in(serialized: bytes) -> bool:
    """jaxlib puts a header of its own before it."""
    return _MAGIC in serialized


def redeem(serialized: bytes, compile_options: bytes) -> Blueprint | None:
    """None if it is no ticket."""
    if not serialized.startswith(_MAGIC):
        return None
    digest, version, code = serialized.removeprefix(_MAGIC).split(b" ", 2)
    unsent = bytecode.UnsentBytecode(code, version.decode(), digest.decode())
    return Blueprint(unsent, "mlir", compile_options)
