"""Which programs of a grid may run at the same time: those that share no output and no scratch."""

from collections.abc import Mapping, Sequence

import numpy as np

from jax_kiln.codegen.kernel.substitution import builder_of, substitute
from jax_kiln.codegen.kernel.values import (
    Axis,
    Constant,
    Fold,
    Load,
    mask_of,
    reachable,
    terms,
    varying,
    volume,
)
from jax_kiln.codegen.loops.grids import GridKernel
from jax_kiln.codegen.loops.ir import Compute, For, If, Statement, bodies_of
from jax_kiln.codegen.loops.meanings import meaning
from jax_kiln.codegen.schedule.statements import touches, whole_axes
from jax_kiln.hlo.ops.grids import Place
from jax_kiln.hlo.scalar import Index, Value

_MOST_ENUMERATED = 1 << 20  # Programs.


def _separated(starts: Sequence[tuple[Value, int]], ids: Index) -> set[Value]:
    """The ids that tell apart where some runs of elements lie, given as (start, length)."""
    steps, lows, highs = set(), [], []
    for start, length in starts:
        coefficients = {x: c for x, c in terms(start)[0].items() if x in ids}
        rest = builder_of(start).combine((start, 1), *((x, -c) for x, c in coefficients.items()))
        steps.add(tuple(sorted(coefficients.items(), key=lambda pair: -abs(pair[1]))))
        lows.append(rest.low)
        highs.append(rest.high + length)
    pending, separated = list(steps.pop()) if len(steps) == 1 else [], set()
    while pending:
        axis, step = pending.pop(0)
        if abs(step) < max(highs) - min(lows) + sum(abs(c) * x.high for x, c in pending):
            break
        separated.add(axis)
    return separated


def _separated_by_blocks(accesses: Sequence[list[Place]], ids: Index) -> set[Value]:
    """For an index map that is no sum of the ids, but needs no data: by trying all of them."""
    blocks = {tuple((x.origin, x.window) for x in places) for places in accesses}
    values = reachable(x.origin for x in accesses[0])
    needs_more = mask_of(values) & ~mask_of(ids) or any(isinstance(x, (Load, Fold)) for x in values)
    if len(blocks) > 1 or needs_more or not accesses[0] or volume(ids) > _MOST_ENUMERATED:
        return set()
    points = np.indices([axis.extent for axis in ids]).reshape(len(ids), -1)
    known = dict(zip(ids, points, strict=True))
    for x in values:
        if not isinstance(x, Axis):
            known[x] = np.asarray(meaning(x, [known[arg] for arg in x.args]))
    origins = np.stack([np.broadcast_to(known[x.origin], volume(ids)) for x in accesses[0]], 1)
    if (origins % [x.window for x in accesses[0]]).any():
        return set()
    _, first, block = np.unique(origins, return_index=True, return_inverse=True, axis=0)
    return {axis for axis in ids if (known[axis][first][block.ravel()] == known[axis]).all()}


def _own_parts(accesses: Sequence[list[Place]], ids: Index) -> set[Value]:
    """Two programs that differ in one of these ids touch different elements of the output."""
    separated: set[Value] = set()
    for places in zip(*accesses, strict=True):
        separated |= _separated([(x.origin, x.window) for x in places], ids)
        separated |= _separated([(x.origin + x.offset, 1) for x in places], ids)
    used = mask_of(x.origin for x in accesses[0])
    if any(axis.free & used for axis in ids if axis not in separated):
        separated |= _separated_by_blocks(accesses, ids)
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
