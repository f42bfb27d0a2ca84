"""The list of families, and the choice of one for each part of a kernel."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from jax_kiln.codegen.analysis.dataflow import joined_in
from jax_kiln.codegen.kernel.axes import simplify_axes
from jax_kiln.codegen.kernel.ir import Kernel, Nest
from jax_kiln.codegen.kernel.joining import lower_joined
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.kernel.splitting import split_at_seams
from jax_kiln.codegen.kernel.values import (
    Argsort,
    Dot,
    Elimination,
    Fold,
    Fourier,
    Load,
    Merge,
    Within,
)
from jax_kiln.codegen.loops.builder import Choices, ProgramBuilder
from jax_kiln.codegen.loops.grids import GridKernel, lower_grid
from jax_kiln.codegen.loops.ir import LoopProgram
from jax_kiln.codegen.loops.lowering import LoopKernel, loop_in, lower_loop
from jax_kiln.codegen.loops.stencils import StencilKernel, lower_stencil
from jax_kiln.codegen.target import Target, TileTarget, VectorTarget
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.grids import grid_in
from jax_kiln.hlo.scalar import Value
from jax_kiln.support import lazy

MOST_CANDIDATES, _MOST_INNER_CANDIDATES = 4, 3


class Family(Protocol):
    """A module with these three functions."""

    def match(self, part: Any, target: Target, /) -> Any:
        """What it has recognised, by structure alone, or None."""

    def schedules(self, matched: Any, /) -> Iterator[Any]:
        """Frozen data, with the one that the cost model likes best first."""

    def build(self, matched: Any, schedule: Any, p: ProgramBuilder, /) -> None:
        """Writes the loop program."""


FAMILIES: list[tuple[str, type[Target], type[Value]]] = [
    ("cpu.blocked_cholesky", VectorTarget, Elimination),
    ("cpu.blocked_solve", VectorTarget, Elimination),
    ("cpu.vector_solve", VectorTarget, Elimination),
    ("gpu.elimination", Target, Elimination),
    ("shared.attention", Target, Dot),
    ("cpu.row_merge", VectorTarget, Merge),
    ("cpu.row_sort", VectorTarget, Argsort),
    ("cpu.row_transform", VectorTarget, Fourier),
    ("gpu.counting_sort", TileTarget, Argsort),
    ("gpu.shared_transform", TileTarget, Fourier),
    ("gpu.shared_bins", TileTarget, Value),
    ("cpu.packed_product", VectorTarget, Dot),
    ("gpu.tensor_product", TileTarget, Dot),
    ("gpu.column_sums", TileTarget, Fold),
    ("gpu.odd_rows", TileTarget, Value),
    ("cpu.owned_runs", VectorTarget, Within),
    ("cpu.owned_rows", VectorTarget, Load),
    ("cpu.row_blocks", VectorTarget, Fold),
    ("cpu.short_rows", VectorTarget, Value),
    ("cpu.vector_loops", VectorTarget, Value),
    ("gpu.thread_tiles", TileTarget, Value),
]
"""Each module here, with the kind of target and of value without which it is not even imported.

A nest gets the first that matches, and the last two leave none. A loop gets `recurrence`, or
`wavefront` if it is tiled in time.
"""


def _family(name: str) -> Family:
    family: Family = lazy.module(f"codegen.families.{name}")
    return family


class Way(NamedTuple):
    """Which of the schedules on offer a kernel gets, counted from the one that the model likes."""

    outer: int = 0
    """Of those from its own family."""
    inner: int = 0
    """Of those for the nests inside, as in attention, a loop or a Pallas kernel."""


BEST = Way()


class Plan(NamedTuple):
    schedule: str
    program: LoopProgram
    inner: Choices

    @property
    def schedules(self) -> list[str]:
        """Its own, and then each distinct one of the nests inside."""
        return [self.schedule, *dict.fromkeys(map(str, self.inner.taken))]


def _first_match(nest: Nest, target: Target) -> tuple[Family, Any]:
    present = {Value, *(kind for each in set(map(type, nest.values)) for kind in each.__mro__)}
    names = (
        name for name, kind, needs in FAMILIES if needs in present and isinstance(target, kind)
    )
    matches = ((family, family.match(nest, target)) for family in map(_family, names))
    return next((family, matched) for family, matched in matches if matched)


def _recognised(kernel: Kernel, target: Target) -> Iterator[tuple[Family, Any]]:
    if isinstance(kernel, GridKernel):
        yield (grid := _family("shared.grid")), grid.match(kernel, target)
    if isinstance(kernel, StencilKernel):
        yield (wavefront := _family("cpu.wavefront")), wavefront.match(kernel, target)
    if isinstance(kernel, LoopKernel):
        yield (recurrence := _family("shared.recurrence")), recurrence.match(kernel.program, target)
    for nest in kernel.nests:
        family, matched = _first_match(nest, target)
        if family is _family("cpu.vector_loops") and len(parts := split_at_seams(nest)) > 1:
            yield from (_first_match(simplify_axes(part), target) for part in parts)
        else:
            yield family, matched


def lower_fusion(fusion: Instruction, target: Target) -> Kernel:
    if parts := joined_in(fusion):
        return lower_joined(fusion, parts, target)
    if programs := grid_in(fusion):
        return lower_grid(fusion, programs, target)
    if loop := loop_in(fusion):
        return (lower_stencil if "wavefront" in loop.attrs else lower_loop)(fusion, loop, target)
    return lower(fusion, target)


def candidates(kernel: Kernel, target: Target) -> list[Way]:
    """For the autotuner: the ways to schedule a kernel that differ, with the model's first."""
    offered = (family.schedules(matched) for family, matched in _recognised(kernel, target))
    counts = (len(list(itertools.islice(each, MOST_CANDIDATES))) for each in offered)
    ways = [Way(outer=n) for n in range(max(counts, default=1))]
    for way in (Way(inner=n) for n in range(1, _MOST_INNER_CANDIDATES)):
        if not any(each.inner.was_offered for each in plan(kernel, target, way)):
            break
        ways.append(way)
    return ways


def plan(kernel: Kernel, target: Target, way: Way = BEST) -> list[Plan]:
    """A program for each nest."""
    plans = []
    for family, matched in _recognised(kernel, target):
        p = ProgramBuilder(kernel.buffers, way.inner)
        schedule = Choices(way.outer).take(family.schedules(matched))
        family.build(matched, schedule, p)
        plans.append(Plan(str(schedule), p.program, p.choices))
    return plans
