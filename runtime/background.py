"""Compiles a small program in a worker process, while the caller goes on to its next lines.

Work without `jit` is hundreds of such programs. A call of one waits in its device's queue.
"""

import dataclasses
import functools
import time
from concurrent.futures import Future

from jax_kiln.codegen.binary import Binary
from jax_kiln.codegen.compiler import check_sizes
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.ops.collectives import BETWEEN_DEVICES, TRANSFERS
from jax_kiln.hlo.ops.sizes import SIZE_OPS
from jax_kiln.runtime import compiling
from jax_kiln.runtime.jobs import Job
from jax_kiln.support.errands import Errands
from jax_kiln.support.errors import KilnError
from jax_kiln.support.store import folder_for

_MOST_INSTRUCTIONS = 200  # A longer one has kernels enough for a team.
# What this process alone can resolve, or what the passes may still refuse.
_NEEDING_THE_CALLER = {
    "custom-call",
    "grid",
    "layout-constraint",
    *SIZE_OPS,
    *TRANSFERS,
    *BETWEEN_DEVICES,
}

_IDLE_SHARE = 0.4  # Of a compile's time. Just calling the program takes less.
_WAITS_THAT_MAKE_A_HABIT, _REFUSALS_BETWEEN_TRIES = 4, 7


class _Habit:
    """Whether the caller only waits for each program. It would then compile them sooner itself."""

    def __init__(self) -> None:
        self.waits = 0
        """In a row, with those for programs that it has kept since."""

    def keeps_the_next(self) -> bool:
        kept = self.waits - _WAITS_THAT_MAKE_A_HABIT
        keeps = kept >= 0 and kept % (_REFUSALS_BETWEEN_TRIES + 1) < _REFUSALS_BETWEEN_TRIES
        self.waits += keeps
        return keeps

    def watch(self, outcome: Future[Binary | KilnError]) -> None:
        start, busy_before = time.monotonic(), time.process_time()

        def judge(_: object) -> None:
            is_idle = time.process_time() - busy_before < _IDLE_SHARE * (time.monotonic() - start)
            self.waits = self.waits + 1 if is_idle else 0

        outcome.add_done_callback(judge)


errands, habit = Errands(__name__), _Habit()


def _has_plain_signature(module: Module) -> bool:
    """Whether its parameters and results come through the passes as they are."""
    memories = {*module.parameter_memories.values(), *module.result_memories.values()}
    layouts = module.parameter_layouts, module.result_layouts
    free = module.free_parameter_layouts, module.free_result_layouts
    arrays = [x.shape for x in (*module.entry.parameters, *module.entry.results)]
    return not (
        any((*layouts, *free, module.aliases, module.donors, memories - {"device"}))
        or module.lacks_size_vectors
        or any(each.is_tuple for each in arrays)
    )


def _suits(job: Job, module: Module) -> bool:
    """Whether nobody can tell where it is compiled. Such a program is never refused later."""
    options, instructions = job.options, module.instructions()
    is_watched = options.dump or options.dump_snapshots or options.check or options.profile
    if is_watched or options.verify or job.is_for_gpu or job.is_tuned(1):
        return False
    if module.device_count > 1 or len(instructions) > _MOST_INSTRUCTIONS:
        return False
    check_sizes(module)
    return (
        _has_plain_signature(module)
        and not any(x.opcode in _NEEDING_THE_CALLER or x.has_side_effect for x in instructions)
        and not compiling.has_data(module)
    )


def _compile(job: Job, module: Module) -> Binary:
    return compiling.compile_module(job, module).binary


def offer(job: Job, module: Module) -> Future[Binary | KilnError] | None:
    """The outcome to come, if the program suits a worker and one has taken it."""
    is_alone = errands.are_done()
    if not _suits(job, module) or (is_alone and habit.keeps_the_next()):
        return None
    # The worker has the cores and the environment that this process had when it started.
    folder = folder_for(job.options)
    cache = str(folder.path) if folder else "off"
    options = dataclasses.replace(job.options, num_threads=job.options.threads, cache=cache)
    settled = dataclasses.replace(job, options=options)
    outcome = errands.offer(functools.partial(_compile, settled, module))
    if outcome and is_alone:
        habit.watch(outcome)
    return outcome
