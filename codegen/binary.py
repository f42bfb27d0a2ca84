"""What the compiler hands to the runtime. Importing this does not load the compiler."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_kiln import protos
from jax_kiln.hlo.literal import Array
from jax_kiln.protos import Message

ABI_VERSION = 2
ENTRY_POINT = "kiln_run"


class Binary(NamedTuple):
    """An executable. Until it is stored, its large constants are not copied into its proto."""

    proto: Message
    large_constants: Sequence[Array] = ()
    """As bytes."""
    is_for_this_processor: bool = False
    """Whether that is known without asking LLVM for the processor's features."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _parsed, (self.proto.SerializeToString(), *self[1:])


def _parsed(proto: bytes, *rest: Any) -> Binary:
    return Binary(protos.Executable.FromString(proto), *rest)
