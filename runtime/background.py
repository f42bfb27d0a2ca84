"""Compiles a small program in a worker process, while the caller goes on to its next lines.

Work without `jit` is hundreds of such programs. A call of one waits in its device's queue.
"""

import dataclasses
import functools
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

errands = Errands(__name__)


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
    if not _suits(job, module):
        return None
    # The worker has the cores and the environment that this process had when it started.
    folder = folder_for(job.options)
    cache = str(folder.path) if folder else "off"
    options = dataclasses.replace(job.options, num_threads=job.options.threads, cache=cache)
    return errands.offer(
        functools.partial(_compile, dataclasses.replace(job, options=options), module)
    )
