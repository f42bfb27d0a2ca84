"""Groups independent kernels that would each leave threads idle, so that they run side by side."""

from collections.abc import Collection, Sequence

from jax_kiln.codegen.host.dependencies import dependencies
from jax_kiln.codegen.host.steps import Touches


def _ancestors(touches: Sequence[Touches | None]) -> list[set[int]]:
    found: list[set[int]] = []
    for direct in dependencies(touches):
        found.append(set(direct).union(*(found[n] for n in direct)))
    return found


def side_by_side(touches: Sequence[Touches | None], narrow: Collection[int]) -> list[list[int]]:
    """The numbers of all launches, in groups to run in turn. Only `narrow` ones share a group.

    The order is kept, except that what a group's later members need goes before the group.
    """
    if len(narrow) < 2:
        return [[n] for n in range(len(touches))]
    ancestors, waiting, groups = _ancestors(touches), list(range(len(touches))), []
    while waiting:
        members, needed = [waiting[0]], set[int]()
        for n in waiting[1:] if waiting[0] in narrow else ():
            if n in narrow and ancestors[n].isdisjoint(members):
                members.append(n)
                needed |= ancestors[n]
        groups += [*([n] for n in waiting if n in needed), members]
        waiting = [n for n in waiting if n not in needed and n not in members]
    return groups
