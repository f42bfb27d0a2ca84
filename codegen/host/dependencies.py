"""Which launches of a straight run must wait for which, from what they read and write."""

from collections.abc import Sequence

from jax_kiln.codegen.host.steps import Place, Span, Touches
from jax_kiln.protos import Binding

_NEVER_WRITTEN = (Binding.PARAMETER, Binding.CONSTANTS, Binding.DEVICE_NUMBER)


def known_touches(touches: Touches, bindings: Sequence[Place]) -> Touches | None:
    """None if the launch is given memory that `touches` does not account for."""
    reads = [x for x in touches.reads if x.place.space not in _NEVER_WRITTEN]
    listed = {x.place for x in (*reads, *touches.writes)}
    is_known = all(x in listed or x.space in _NEVER_WRITTEN for x in bindings)
    return Touches(reads, touches.writes) if is_known else None


def clash(first: Sequence[Span], second: Sequence[Span]) -> bool:
    return any(x.overlaps(y) for x in first for y in second)


def _conflict(x: Touches | None, y: Touches | None) -> bool:
    return not x or not y or clash(x.writes, [*y.reads, *y.writes]) or clash(x.reads, y.writes)


def dependencies(launches: Sequence[Touches | None]) -> list[list[int]]:
    """For each launch, the earlier ones that it must follow, but for those that others imply."""
    edges: list[list[int]] = []
    ancestors: list[int] = []  # A bit for each launch.
    for number, touches in enumerate(launches):
        direct, implied = [], 0
        for earlier in reversed(range(number)):
            if not implied >> earlier & 1 and _conflict(launches[earlier], touches):
                direct.append(earlier)
                implied |= ancestors[earlier] | 1 << earlier
        edges.append(direct[::-1])
        ancestors.append(implied)
    return edges
