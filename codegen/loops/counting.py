"""Counts the tasks of loop programs."""

import math
from collections.abc import Sequence

from jax_kiln.codegen.kernel.interleaving import is_interleaved
from jax_kiln.codegen.kernel.values import volume
from jax_kiln.codegen.loops.ir import Compute, LoopProgram, Parallel

_FEWEST_SHARED_BYTES = 512 << 10


def task_count(program: LoopProgram) -> int:
    match program.body:
        case [Parallel(axes=axes)]:
            return volume(axes)
        case [Compute(tiling=tiling)]:
            return math.prod(share.parts for share in tiling.shares)
    return 1


def block_count(program: LoopProgram) -> int:
    """Of a GPU's launch."""
    return program.persistent_blocks or task_count(program)


def shares_a_launch(programs: Sequence[LoopProgram]) -> bool:
    """Whether a kernel's programs are worth several threads, and share few cache lines."""
    nests = [
        each.nest for program in programs for each in program.body if isinstance(each, Compute)
    ]
    if len(nests) != len(programs) or len(nests) < 2 or any(map(is_interleaved, nests)):
        return False
    written = sum(
        volume(x.grid) * store.values[0].dtype.itemsize for x in nests for store in x.stores
    )
    return written >= _FEWEST_SHARED_BYTES


def kernel_tasks(programs: Sequence[LoopProgram]) -> int:
    """The most that can run at once."""
    tasks = list(map(task_count, programs))
    return sum(tasks) if shares_a_launch(programs) else max([1, *tasks])
