"""Runs a program under the profiler, to set measured times beside the predicted ones."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jax_kiln.codegen.compiler import Compilation
from jax_kiln.hlo.ir import NOWHERE, Source
from jax_kiln.pjrt_c_api_shim import entry_points
from jax_kiln.reports.analysis import analyze
from jax_kiln.reports.report import Report
from jax_kiln.runtime.executables import Executable, compile_job
from jax_kiln.runtime.jobs import Job
from jax_kiln.runtime.loading.loader import LoadedProgram, loaded_program
from jax_kiln.runtime.loading.tallies import Measured, Tallies
from jax_kiln.runtime.tuning import timing
from jax_kiln.support import progress
from jax_kiln.support.errors import FailedPrecondition
from jax_kiln.support.libraries import is_library

_MOST_RUNS = 30
_PATIENCE_SECONDS = 0.5

FRAME_LIMIT = "jax_traceback_in_locations_limit"
"""JAX keeps 10 frames for each op, and a library's own often fill them."""


def users_site() -> Source:
    """The innermost line of the user's on this thread's stack."""
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return Source("", frame.f_code.co_filename, frame.f_lineno) if frame else NOWHERE


def recompiled(executable: Executable) -> Compilation:
    """The compiler is deterministic, so this is the same program, with all that was known of it."""
    architecture = executable.proto.gpu_architecture
    return compile_job(Job.of(executable.blueprint, architecture), with_callers=True)


def measure(call: Callable[[], object]) -> tuple[LoadedProgram, Measured]:
    """The last program that `call` runs, and the medians of several runs."""
    with progress.doing("measuring"), timing.tracing() as take:
        call()
        if not (trace := take()).last_program:
            raise FailedPrecondition("There is nothing to explain: no kiln program ran.")
        loaded = loaded_program(trace.last_program)
        tallies = Tallies(loaded)
    runs, deadline = list[Measured](), time.perf_counter() + _PATIENCE_SECONDS
    with progress.doing("measuring"):
        while not runs or (len(runs) < _MOST_RUNS and time.perf_counter() < deadline):
            call()
            runs.append(tallies.take())
    steps = {
        n: statistics.median(run.step_seconds.get(n, 0) for run in runs)
        for n in runs[0].step_seconds
    }
    whole = statistics.median(run.seconds for run in runs)
    return loaded, Measured(
        runs[0].calls, whole, steps, runs[0].step_runs, runs[-1].sampled
    ).fitted()


@contextlib.contextmanager
def _keeping_compilations() -> Iterator[dict[LoadedProgram, Compilation | None]]:
    import jax

    kept: dict[LoadedProgram, Compilation | None] = {}
    limit = getattr(jax.config, FRAME_LIMIT)
    jax.config.update(FRAME_LIMIT, -1)
    entry_points.watchers.append(kept.__setitem__)
    try:
        yield kept
    finally:
        entry_points.watchers.remove(kept.__setitem__)
        jax.config.update(FRAME_LIMIT, limit)


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Compiles `function` for kiln, runs it a few times, and reports on its time and memory.

    It may be jitted already. It runs on copies of the arguments, so none is donated.
    """
    import jax

    from jax_kiln.platforms import is_kiln

    default = jax.local_devices()[0]
    device = default if is_kiln(default.client) else jax.local_devices(backend="kiln")[0]
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)

    def copy(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        is_on_kiln = all(is_kiln(each.client) for each in x.devices())
        return x.copy() if is_on_kiln else jax.device_put(x, device)

    def call() -> None:
        copies, named = jax.block_until_ready(jax.tree.map(copy, (args, kwargs)))
        with jax.default_device(device):
            jax.block_until_ready(jitted(*copies, **named))
            jax.effects_barrier()

    with progress.shown():
        with _keeping_compilations() as compilations:
            loaded, measured = measure(call)
        compiled = compilations.get(loaded) or recompiled(
            entry_points.executable_of(loaded.program)
        )
        return analyze(compiled, measured, users_site())
