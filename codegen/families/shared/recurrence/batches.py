"""Finds the axes along which a loop is many independent recurrences."""

import dataclasses
from collections.abc import Iterator

from jax_kiln.codegen.kernel.ir import Nest
from jax_kiln.codegen.kernel.values import Fold, Load, only, volume
from jax_kiln.codegen.loops.ir import Compute, LoopProgram, nests_of
from jax_kiln.codegen.schedule.dependences import digit_stride
from jax_kiln.hlo.scalar import Value


@dataclasses.dataclass(eq=False)
class ParallelAxis:
    """An axis with no loop-carried dependence: each step touches only its own part of the state."""

    extent: int
    axes: list[Value | None]
    """What it is in each nest, in the program's order."""
    strides: dict[int, int]
    """For each buffer that changes. It is 0 where all steps have the same."""


def accesses(nest: Nest) -> Iterator[tuple[int, Value]]:
    yield from ((load.buffer, load.offset) for load in only(Load, nest.values))
    yield from ((store.buffer, store.offset) for store in nest.stores)


def _strides_along(nest: Nest, axis: Value | None, written: set[int]) -> dict[int, int] | None:
    """None if two steps of `axis` might touch one element, or an offset hides how they move."""
    folded = {each for fold in only(Fold, nest.values) for each in fold.axes}
    if axis in nest.serial or axis in folded:
        return None
    strides: dict[int, int] = {}
    for buffer, offset in accesses(nest):
        moves = axis and buffer in written and offset.free & axis.free
        if (step := digit_stride(offset, axis) if axis and moves else 0) is None:
            return None
        if buffer in written and strides.setdefault(buffer, step) != step:
            return None
    is_shared = (x for store in nest.stores if not strides[store.buffer] for x in store.inputs())
    return None if axis and any(x.free & axis.free for x in is_shared) else strides


def _batch(program: LoopProgram, extent: int, others: list[ParallelAxis]) -> ParallelAxis | None:
    nests = nests_of(program.body)
    written = {store.buffer for nest in nests for store in nest.stores}
    batch = ParallelAxis(extent, [], {})
    for place, nest in enumerate(nests):
        taken = [other.axes[place] for other in others]
        for axis in [*(x for x in nest.grid if x.extent == extent and x not in taken), None]:
            strides = _strides_along(nest, axis, written)
            if strides is not None and all(
                batch.strides.get(n, x) == x for n, x in strides.items()
            ):
                batch.axes.append(axis)
                batch.strides.update(strides)
                break
        else:
            return None
    # Tasks can share a buffer of the kernel's only to leave the same result there.
    in_loop = (each for each in program.body if not isinstance(each, Compute))
    changing = {buffer for nest in nests_of(in_loop) for buffer, _ in accesses(nest)}
    is_private = all(step or n < 0 or n not in changing for n, step in batch.strides.items())
    return batch if is_private and any(batch.axes) else None


def find_batches(program: LoopProgram) -> list[ParallelAxis]:
    """Each is an axis of the largest array that the loop carries. The longest comes first."""
    carried = [each.nest for each in program.body if isinstance(each, Compute)]
    largest = max(carried, key=lambda nest: volume(nest.grid), default=None)
    batches: list[ParallelAxis] = []
    for extent in sorted((axis.extent for axis in largest.grid), reverse=True) if largest else ():
        batches += filter(None, [_batch(program, extent, batches)])
    return batches
