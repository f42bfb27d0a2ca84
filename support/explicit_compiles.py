"""Tells a compile that was asked for from one on the way to a call, which PJRT does not.

They are counted for the whole process, since jaxlib may compile on a thread of its own.
"""

import contextlib
from collections.abc import Iterator

are_marked = False
"""Whether the client marks them, as JAX does through a gate. Otherwise all count as explicit."""
_under_way: list[None] = []


@contextlib.contextmanager
def marking() -> Iterator[None]:
    _under_way.append(None)
    try:
        yield
    finally:
        _under_way.pop()


def may_be_under_way() -> bool:
    return bool(_under_way) or not are_marked
