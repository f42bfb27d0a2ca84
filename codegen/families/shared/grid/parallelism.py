"""Which programs of a grid may run at the same time: those that share no output and no scratch."""

from collections.abc import Mapping, Sequence

from jax_kiln.codegen.kernel.substitution import builder_of, substitute
from jax_kiln.codegen.kernel.values import (
    Constant,
    mask_of,
    varying,
)
from jax_kiln.codegen.loops.grids import GridKernel
from jax_kiln.codegen.loops.ir import Compute, For, If, Statement, bodies_of
from jax_kiln.codegen.schedule.dependences import Access, separating_axes, separating_axes_of_block
from jax_kiln.codegen.schedule.statements import touches, whole_axes
from jax_kiln.hlo.ops.grids import BlockPosition
from jax_kiln.hlo.scalar import Index, Value


def _own_parts(accesses: Sequence[list[BlockPosition]], ids: Index) -> set[Value]:
    """Two programs that differ in one of these ids touch different elements of the output."""
    separated: set[Value] = set()
    for places in zip(*accesses, strict=True):
        separated |= separating_axes([Access(x.origin, x.window) for x in places], ids)
        separated |= separating_axes([Access(x.origin + x.offset) for x in places], ids)
    block, *others = {tuple(Access(x.origin, x.window) for x in places) for places in accesses}
    used = mask_of(x.start for x in block)
    if not others and any(axis.free & used for axis in ids if axis not in separated):
        separated |= separating_axes_of_block(block, ids)
    return separated


def _reads_first(
    body: Sequence[Statement], buffer: int, size: int, fixed: Mapping[Value, Value]
) -> bool | None:
    """True if it may load what the buffer held, False if it overwrites that first, else None."""
    for s in body:
        for each in touches(s):
            if each.buffer == buffer and not each.is_store:
                return True
            if each.buffer == buffer and isinstance(s, Compute):
                if whole_axes(each, size, s.nest.grid) is not None:
                    return False
        bodies = bodies_of(s)
        if isinstance(s, If) and isinstance(known := substitute([s.condition], fixed)[0], Constant):
            bodies = [s.body if known.literal else s.otherwise]
        inner = {_reads_first(each, buffer, size, fixed) for each in bodies}
        always_runs = isinstance(s, If) or (isinstance(s, For) and not (s.start or s.stop))
        if True in inner or (inner == {False} and always_runs):
            return True in inner
    return None


def inherited_scratch(kernel: GridKernel, sequential: Sequence[Value]) -> list[int]:
    """The scratch whose old contents may be read in a run of programs along these ids."""
    first, program = {x: builder_of(x).index(0) for x in sequential}, kernel.program

    def is_inherited(n: int) -> bool:
        size = program.buffer(n).size
        reads = _reads_first(program.body, n, size, first)
        # What the first program leaves alone, any later one may read.
        return bool(_reads_first(program.body, n, size, {}) if reads is None else reads)

    return list(filter(is_inherited, kernel.scratch))


def parallel_ids(kernel: GridKernel) -> Index:
    """Scratch is shared by runs of programs, each of which begins by overwriting it."""
    ids = varying(kernel.ids)
    counts = (n for n in range(len(ids), 0, -1) if not inherited_scratch(kernel, ids[n:]))
    free = {*ids[: next(counts, 0)], *kernel.independent}
    for accesses in kernel.accesses.values():
        free &= _own_parts(accesses, ids)
    return tuple(axis for axis in ids if axis in free)
