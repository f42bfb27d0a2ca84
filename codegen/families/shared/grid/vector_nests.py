"""On a CPU: gives each of a program's nests its loops, and reuses the memory between them."""

import collections
from collections.abc import Collection, Sequence

from jax_kiln.codegen.families.cpu import packed_product, row_sort, row_transform, vector_loops
from jax_kiln.codegen.families.shared.grid.interiors import with_interior
from jax_kiln.codegen.families.shared.grid.tasks import TaskBuilder
from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.ir import Buffer, Nest
from jax_kiln.codegen.loops.builder import ProgramBuilder
from jax_kiln.codegen.loops.ir import For, LoopProgram, Statement, While, walk
from jax_kiln.codegen.schedule.statements import relocated, touches, with_nests
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.dtypes import DType

_FEWEST_REUSED_BYTES = 1024  # Smaller buffers may become registers.


class _Reusing(TaskBuilder):
    """A family's local buffers are free again once its nest is over."""

    def __init__(self, outer: ProgramBuilder) -> None:
        super().__init__(outer)
        self._made: dict[Buffer, list[int]] = collections.defaultdict(list)
        self.taken: collections.Counter[Buffer] = collections.Counter()

    def local(self, dtype: DType, size: int) -> int:
        made = self._made[wanted := Buffer(dtype, size)]
        if self.taken[wanted] == len(made):
            made.append(super().local(dtype, size))
        self.taken[wanted] += 1
        return made[self.taken[wanted] - 1]


def _lifetimes(body: Sequence[Statement]) -> dict[int, list[int]]:
    """Each local's first and last statement. One from before a loop lives until that is over."""
    lifetimes, statements = dict[int, list[int]](), list(walk(body))
    ends = [n + len(list(walk([s]))) - 1 for n, s in enumerate(statements)]
    for n, s in enumerate(statements):
        for buffer in (each.buffer for each in touches(s) if each.buffer < 0):
            span = lifetimes.setdefault(buffer, [n, n])
            span[1] = max(span[1], ends[n])
    for n, s in enumerate(statements):
        for span in lifetimes.values() if isinstance(s, (For, While)) else ():
            span[1] = max(span[1], ends[n]) if span[0] < n <= span[1] else span[1]
    return lifetimes


def _reused(program: LoopProgram, body: list[Statement], kept: Collection[int]) -> list[Statement]:
    """A buffer that is no longer needed is still in the cache, so the next of its size takes it."""
    homes, ends = dict[int, tuple[int, int]](), dict[int, int]()
    for number, (first, last) in _lifetimes(body).items():
        buffer = program.buffer(number)
        if number not in kept and buffer.nbytes >= _FEWEST_REUSED_BYTES:
            free = (n for n, end in ends.items() if end < first and program.buffer(n) == buffer)
            if (home := next(free, number)) != number:
                homes[number], program.locals[~number] = (home, 0), Buffer(buffer.dtype, 0)
            ends[home] = last
    return relocated(body, homes)


def write(
    outer: ProgramBuilder, body: list[Statement], scratch: Collection[int], target: VectorTarget
) -> list[Statement]:
    p = _Reusing(outer)

    def statements(nest: Nest) -> list[Statement]:
        nest = simplify_axes(nest)
        p.taken.clear()
        with p.inside([]) as written:
            if packed := packed_product.match(nest, target):
                packed = packed._replace(may_divide=False)
                packed_product.build(packed, p.choices.take(packed_product.schedules(packed)), p)
            elif rows := row_sort.match(nest, target):
                row_sort.build(rows, next(row_sort.schedules(rows)), p)
            elif transform := row_transform.match(nest, target):
                row_transform.build(transform, next(row_transform.schedules(transform)), p)
            else:
                vector_loops.add_nest(p, nest, target)
        return written

    return with_nests(with_nests(_reused(p.program, body, scratch), with_interior), statements)
