"""Exchanges between processes that NCCL can do as collectives of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_kiln import protos
from jax_kiln._native import lib
from jax_kiln.protos import Message

# In the order of NCCL's numbers.
_TYPES = ("s8", "u8", "s32", "u32", "s64", "u64", "f16", "f32", "f64", "bf16")
_REDUCERS = ("add", "multiply", "maximum", "minimum")
_FLOATS = ("f16", "f32", "f64", "bf16")
_TARGET_BINDING = 1


class Collective(NamedTuple):
    """A `kiln_collective`, whose members are still devices' numbers in the program."""

    kind: int
    element_type: int
    reducer: int
    target: int
    elements: int
    members: tuple[int, ...]

    @property
    def reduces(self) -> bool:
        return bool(self.kind != lib.KILN_ALL_GATHER)


def find_collective(exchange: Message, group: Sequence[int]) -> Collective | None:
    members = tuple(group)
    if exchange.HasField("reduction"):
        whole = exchange.reduction
        # NCCL's extremes would drop a NaN.
        reducers = _REDUCERS[:2] if whole.element_type in _FLOATS else _REDUCERS
        if whole.element_type in _TYPES and whole.reducer in reducers:
            kind = lib.KILN_REDUCE_SCATTER if whole.is_scattered else lib.KILN_ALL_REDUCE
            numbers = _TYPES.index(whole.element_type), _REDUCERS.index(whole.reducer)
            elements = whole.count // len(group) if whole.is_scattered else whole.count
            return Collective(kind, *numbers, whole.target, elements, members)
    has_equal_parts = exchange.whole_bytes in (0, exchange.part_bytes * len(group))
    if exchange.pattern == protos.Exchange.GATHER and has_equal_parts and exchange.part_bytes:
        bytes_ = _TYPES.index("u8")
        return Collective(
            lib.KILN_ALL_GATHER, bytes_, 0, _TARGET_BINDING, exchange.part_bytes, members
        )
    return None
