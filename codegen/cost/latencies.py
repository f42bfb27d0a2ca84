"""Dependence chains on a CPU: how many cycles pass before a value is ready."""

from collections.abc import Iterable, Sequence

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import (
    Bitcast,
    Convert,
    Library,
    Load,
    Primitive,
    Reduce,
    Result,
    mask_of,
    reachable,
)
from jax_kiln.hlo.scalar import Value

_DIVISIONS = frozenset(("div", "rem", "sqrt"))
_BY_KIND: dict[type[Value], int] = {
    Bitcast: 0,
    Result: 0,
    Convert: 3,
    Load: 5,
    Reduce: 12,
    Library: 40,
}
_OF_DIVISION, _OF_FLOATS, _OF_FORWARDING = 13, 3, 6


def is_division(x: Value) -> bool:
    return isinstance(x, Primitive) and x.opcode in _DIVISIONS


def latency(x: Value) -> int:
    """From when its arguments are ready."""
    if not isinstance(x, Primitive):
        return _BY_KIND.get(type(x), 1)
    if x.opcode in _DIVISIONS:
        return _OF_DIVISION
    return _OF_FLOATS if x.dtype.is_float or x.opcode == "mul" else 1


def longest_chain(roots: Iterable[Value]) -> int:
    ready: dict[Value, int] = {}
    for x in reachable(roots):
        ready[x] = latency(x) + max(map(ready.__getitem__, x.args)) if x.args else 0
    return max(ready.values())


def _step(nests: Sequence[Nest], stored: dict[int, int]) -> None:
    """Moves on the cycle at which each local buffer was last stored to."""
    for nest in nests:
        ready, outer = dict[Value, int](), ~mask_of(nest.grid)
        for x in nest.values:
            if waits := [ready[arg] for arg in x.args if arg in ready]:
                ready[x] = max(waits) + latency(x)
            if isinstance(x, Load) and x.buffer in stored:
                is_in_register = not x.offset.free & outer and x not in ready
                forwarded = stored[x.buffer] + (0 if is_in_register else _OF_FORWARDING)
                ready[x] = max(ready.get(x, 0), forwarded)
        for store in (each for each in nest.stores if each.buffer in stored):
            earlier = stored[store.buffer] if store.offset.free & outer else 0
            stored[store.buffer] = max(earlier, *(ready.get(x, 0) for x in store.inputs()))


def recurrence_cycles(nests: Sequence[Nest]) -> int:
    """The least that a step of a loop of these nests takes, since it waits for the one before."""
    stored = {store.buffer: 0 for nest in nests for store in nest.stores if store.buffer < 0}
    if not stored:
        return 0
    _step(nests, stored)
    first = dict(stored)
    _step(nests, stored)
    return max(stored[buffer] - first[buffer] for buffer in stored)
