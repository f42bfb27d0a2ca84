"""Times the model's best few schedules for heavy kernels, and remembers which won."""

import contextlib
import hashlib
from pathlib import Path

from jax_kiln.codegen.analysis.dataflow import overwritten_inputs
from jax_kiln.codegen.compiler import AnyTarget, generate
from jax_kiln.codegen.cost.timer import Timer, timing_key
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.planning import candidates, lower_fusion, plan
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.gpu.cubins import compile_kernels
from jax_kiln.codegen.gpu.statements import translate
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.loops.lowering import loop_in
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.grids import grid_in
from jax_kiln.runtime.loading import direct
from jax_kiln.runtime.loading.loader import gpu_architecture
from jax_kiln.runtime.tuning.timing import best_seconds
from jax_kiln.support import files, machine, version
from jax_kiln.support.errors import (
    FailedPrecondition,
    InvalidArgument,
    KilnError,
    ResourceExhausted,
)
from jax_kiln.support.options import Options

_FORMAT = "kiln autotuning 2"
_LIGHTEST_SECONDS = 50e-6
_PATIENCE_SECONDS = 0.02
_LEAST_GAIN = 1.03  # Anything less may be noise.


def is_wanted(options: Options, architecture: str, device_count: int) -> bool:
    """By default, only for a GPU that is present, whose rates the model has never measured.

    Nor for several, since each process would choose for itself and their bits could differ.
    """
    if options.autotune != "auto":
        return options.autotune != "off"
    if not architecture.startswith("sm_") or device_count > 1:
        return False
    with contextlib.suppress(KilnError):
        return gpu_architecture(direct.devices(True)[0]) == architecture
    return False


def _entry(key: str, schedules: list[str]) -> bytes:
    """It repeats its key, so only a whole entry under the right name reads as one."""
    return "\n".join([_FORMAT, key, *schedules, ""]).encode()


def _read(path: Path, offered: list[list[str]]) -> list[str] | None:
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        return next((each for each in offered if data == _entry(path.name, each)), None)
    return None


def _seconds(fusion: Instruction, target: AnyTarget, schedules: list[str]) -> float:
    b = Builder(fusion.source)
    call = b.append(fusion.clone([b.parameter(x.shape) for x in fusion.operands]))
    call.name = fusion.name
    module = Module("trial", b.finish("trial", b.tuple(b.unpack(call))))
    module.parameter_layouts = {n: x.shape.minor_to_major for n, x in enumerate(call.operands)}
    module.result_layouts = {n: x.minor_to_major for n, x in enumerate(call.shape.leaves())}
    trial = generate(
        module, KernelTable(target), target, Dump(Options()), None, lambda *_: schedules
    )
    return best_seconds(trial.binary, _PATIENCE_SECONDS)


def _fastest(fusion: Instruction, target: AnyTarget, offered: list[list[str]]) -> list[str]:
    if isinstance(target, GpuTarget):  # All at once, and the trials then find them in the cache.
        kernel, name = lower_fusion(fusion, target), fusion.name.replace("-", "_")
        ways = ([x.program for x in plan(kernel, target, each)] for each in offered)
        compile_kernels([translate(name, programs) for programs in ways], target)
    seconds = [_seconds(fusion, target, each) for each in offered]
    seconds[0] /= _LEAST_GAIN
    return offered[seconds.index(min(seconds))]


def choose_schedules(options: Options, fusion: Instruction, target: AnyTarget) -> list[str]:
    # Made-up operands could keep a loop from ending.
    has_loops = loop_in(fusion) or grid_in(fusion)
    if overwritten_inputs(fusion) or has_loops or Timer(target)(fusion) < _LIGHTEST_SECONDS:
        return []
    offered = candidates(lower_fusion(fusion, target), target)
    if len(offered) < 2:
        return []
    setting = timing_key(fusion), target.name, machine.processor_identity(), target.threads
    key = hashlib.sha256(repr((setting, version.compiler_digest())).encode()).hexdigest()
    path = Path(options.autotune_cache or files.cache_folder() / "autotuning") / key
    if (schedules := _read(path, offered)) or options.autotune == "read":
        return schedules or []
    try:
        schedules = _fastest(fusion, target, offered)
    except (FailedPrecondition, InvalidArgument, ResourceExhausted):
        # The target is not this machine, or it has no room for the trial.
        return []
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        files.write_atomically(path, _entry(key, schedules))
    return schedules
