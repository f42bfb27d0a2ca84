"""Compiles a job, and keeps the result in the store. Importing this loads the compiler."""

import functools
from pathlib import Path

from jax_kiln import protos
from jax_kiln.codegen.compiler import Compilation, build
from jax_kiln.codegen.extensions import custom_partitioners
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.literal import DATA_BYTES
from jax_kiln.runtime import program_store
from jax_kiln.runtime.jobs import Job
from jax_kiln.runtime.tuning import performance
from jax_kiln.support import progress
from jax_kiln.support.store import store_for


def has_data(module: Module) -> bool:
    """Whether it has a constant that may not be written to the store."""
    return any(
        x.opcode == "constant" and x.shape.nbytes > DATA_BYTES for x in module.instructions()
    )


def compile_module(job: Job, module: Module) -> Compilation:
    """`module` is the job's program, as it was read. It is left optimised."""
    options, came_with_data = job.options, has_data(module)
    target = performance.find_target(job.target, options, job.tables)
    asks_python = any(x.attrs.get("target") in custom_partitioners for x in module.instructions())
    profile, tuner, consulted = (
        protos.Profile.FromString(job.tables.profile or b""),
        None,
        list[Path](),
    )
    if job.is_tuned(module.device_count):
        from jax_kiln.runtime.tuning.autotuning import choose_schedules

        tuner = functools.partial(choose_schedules, options, consulted)
    with progress.doing(f"compiling {module.name}"):
        times = performance.times_by_key(profile)
        compiled = build(module, target, options, times, tuner, store_for(options))
    if options.profile and profile.instructions:
        from jax_kiln.runtime.tuning import profile_use

        profile_use.report(profile, options.profile, module)
    compiled.binary.proto.source_digest = job.blueprint.digests.program
    if not asks_python:  # No key could cover a partitioner's answers.
        program_store.keep(job, compiled.binary, compiled.program.pooled, came_with_data, consulted)
    return compiled
