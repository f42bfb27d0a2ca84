"""Prices a CPU's loop programs as they will be built. A `While` counts once."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_kiln.codegen.cost.latencies import recurrence_cycles
from jax_kiln.codegen.cost.nests import nest_price
from jax_kiln.codegen.kernel.values import Cap, Load, volume
from jax_kiln.codegen.loops.counting import kernel_tasks
from jax_kiln.codegen.loops.ir import (
    Compute,
    For,
    If,
    LoopProgram,
    Matmul,
    Parallel,
    Sort,
    Statement,
    Transform,
    While,
    bodies_of,
    nests_of,
    walk,
)
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.support.integers import ceil_div

_OF_PEAK = 0.87  # What a microkernel reaches while its factors stream through the caches.
_TILE_CYCLES = 15  # To enter and leave a microkernel's loop.
_SORTING_CYCLES = {"in vectors": 0.45, "with places": 1.3, "one by one": 5.0}
"""For each element and each doubling of the length, with vectors of 16 lanes."""
_SORT_CALL_CYCLES = 75
_BUTTERFLY_INSTRUCTIONS = 11  # For each vector of points and each doubling of the length.


class Work(NamedTuple):
    instructions: float = 0
    """Apart from those inside a `Matmul`, `Sort` or `Transform`."""
    cycles: float = 0
    """Of one core that did all the tasks, if no load had to wait for memory."""
    product_cycles: float = 0
    """Those of them in a `Matmul`, or in copying to local buffers."""
    tasks: int = 1


def _total(parts: Iterable[Work], times: float = 1) -> Work:
    instructions = cycles = product_cycles = 0.0
    for each in parts:
        instructions += each.instructions
        cycles += each.cycles
        product_cycles += each.product_cycles
    return Work(times * instructions, times * cycles, times * product_cycles)


def tile_step_cycles(rows: int, vectors: int) -> float:
    """Of one step of the depth in a microkernel, which holds that many sums in registers."""
    # Two multiply-adds and two loads a cycle, and four cycles until a sum can be added to.
    return max(rows * vectors / 2, (rows + vectors) / 2 + 0.25, 4.5)


def _matmul_cycles(s: Matmul, target: VectorTarget) -> float:
    height, depth = volume(s.m), volume(s.k)
    if 2 * s.skipped.high > depth:  # A triangle. Less is only the overlap of a last block.
        depth -= (s.skipped.low + s.skipped.high) // 2
    step = tile_step_cycles(s.rows, s.vectors) * 2 * target.core.multiply_add_cycles / _OF_PEAK
    return height / s.rows * (depth * step + s.rows * s.vectors + _TILE_CYCLES)


def _sort_cycles(s: Sort, program: LoopProgram, target: VectorTarget) -> float:
    dtype, length = program.buffer(s.keys[0])
    if s.order == s.keys[0]:
        each = _SORTING_CYCLES["in vectors"] * 16 / target.lanes_of(dtype)
    else:
        is_in_vectors = not s.less and dtype.itemsize == 4 and target.lanes >= 16
        each = _SORTING_CYCLES["with places" if is_in_vectors else "one by one"]
    return _SORT_CALL_CYCLES + each * length * math.log2(length)


def _transform_cycles(s: Transform, program: LoopProgram, target: VectorTarget) -> float:
    dtype, size = program.buffer(s.roots)
    vectors = size / 2 * ceil_div(s.rows, target.lanes_of(dtype))
    return vectors * math.log2(size / 2) * _BUTTERFLY_INSTRUCTIONS * target.core.vector_cycles


def _trips(loop: For) -> float:
    """Their mean if they vary, as in a triangle. A cap only shortens a last, partial run."""
    if not loop.stop and not loop.start:
        return loop.axis.extent
    stop = loop.stop.args[0] if isinstance(loop.stop, Cap) else loop.stop
    count = (stop or loop.axis.extent) - loop.start if loop.start else stop
    assert count
    most = min(count.high, loop.axis.extent)
    return most if isinstance(loop.stop, Cap) else (max(count.low, 0) + most) / 2


def _loop_work(loop: For, step: Work) -> Work:
    if all(isinstance(each, (Compute, If)) for each in walk(loop.body)):
        step = step._replace(cycles=max(step.cycles + 1, recurrence_cycles(nests_of(loop.body))))
    return _total([step], _trips(loop))


def _work(s: Statement, program: LoopProgram, target: VectorTarget) -> Work:
    inner = [_total(_work(each, program, target) for each in body) for body in bodies_of(s)]
    match s:
        case Compute(nest=nest, tiling=tiling):
            instructions, cycles = nest_price(nest, tiling, target)
            packs = all(x.buffer < 0 and isinstance(x.values[0], Load) for x in nest.stores)
            return Work(instructions, cycles, cycles * packs)
        case Matmul():
            return Work(0, cycles := _matmul_cycles(s, target), cycles)
        case Sort():
            return Work(0, _sort_cycles(s, program, target))
        case Transform():
            return Work(0, _transform_cycles(s, program, target))
        case Parallel(axes=axes):
            return _total(inner, volume(axes))
        case For():
            return _loop_work(s, *inner)
        case If():
            return max(inner, key=lambda each: each.cycles)
    return _total(inner)


def is_counted(program: LoopProgram) -> bool:
    """Whether `work_of` has all the instructions of the program's own code, apart from routines."""
    return not any(isinstance(each, While | Sort) for each in walk(program.body))


def work_of(programs: Sequence[LoopProgram], target: VectorTarget) -> Work:
    """Of one kernel."""
    total = _total(_work(s, program, target) for program in programs for s in program.body)
    return total._replace(tasks=kernel_tasks(programs))
