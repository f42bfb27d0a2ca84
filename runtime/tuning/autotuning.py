"""Times the model's best few schedules for heavy kernels, and remembers which won."""

import contextlib
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

from jax_kiln.codegen.analysis.dataflow import overwritten_inputs
from jax_kiln.codegen.compiler import AnyTarget
from jax_kiln.codegen.cost.timer import Timer, timing_key
from jax_kiln.codegen.families.planning import BEST, Way, candidates, lower_fusion
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.loops.grids import GridKernel
from jax_kiln.codegen.loops.ir import While, walk
from jax_kiln.codegen.loops.lowering import LoopKernel
from jax_kiln.hlo.ir import Instruction
from jax_kiln.runtime.tuning.trials import time_all, triton_kernels
from jax_kiln.support import files, machine, version
from jax_kiln.support.options import Options
from jax_kiln.support.store import store_for

_FORMAT = "kiln autotuning 3"
_LIGHTEST_SECONDS = 50e-6
_LEAST_GAIN = 1.03  # Anything less may be noise.


def _entry(key: str, winner: int) -> bytes:
    """It repeats its key, so only a whole entry under the right name reads as one."""
    return f"{_FORMAT}\n{key}\n{winner}\n".encode()


def _read(path: Path, count: int) -> int | None:
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        return next((n for n in range(count) if data == _entry(path.name, n)), None)
    return None


def _offered(fusion: Instruction, target: AnyTarget) -> list[Way]:
    if overwritten_inputs(fusion) or Timer(target)(fusion) < _LIGHTEST_SECONDS:
        return []
    kernel = lower_fusion(fusion, target)
    body = kernel.program.body if isinstance(kernel, LoopKernel | GridKernel) else []
    if any(isinstance(each, While) for each in walk(body)):
        return []  # Made-up operands could keep it from ending.
    offered = candidates(kernel, target)
    return offered if len(offered) > 1 else []


def _class_of(fusion: Instruction, ways: list[Way], target: AnyTarget) -> object:
    """On a GPU, sizes that share all their cubins and take about as long also share a result."""
    if not isinstance(target, GpuTarget):
        return timing_key(fusion), ways
    templates = [each.template() for each in triton_kernels(fusion, ways, target)]
    return templates, round(math.log2(Timer(target)(fusion)))


def _path(options: Options, fusion: Instruction, ways: list[Way], target: AnyTarget) -> Path:
    work = _class_of(fusion, ways, target)
    setting = work, target.name, machine.processor_identity(), target.threads
    key = hashlib.sha256(repr((setting, version.compiler_digest())).encode()).hexdigest()
    return options.autotuning_folder / key


def choose_schedules(
    options: Options, consulted: list[Path], fusions: Sequence[Instruction], target: AnyTarget
) -> list[Way]:
    """It adds to `consulted` the paths of the results that it looks for."""
    offered = {x: ways for x in fusions if (ways := _offered(x, target))}
    paths = {x: _path(options, x, ways, target) for x, ways in offered.items()}
    consulted += paths.values()
    winners = {path: _read(path, len(offered[x])) for x, path in paths.items()}
    untried = {path: x for x, path in paths.items() if winners[path] is None}
    to_time = {x: offered[x] for x in untried.values() if options.autotune != "read"}
    for x, seconds in time_all(to_time, target, store_for(options)):
        seconds[0] /= _LEAST_GAIN
        if min(seconds) < math.inf:  # Or else the target is not this machine, or has no room.
            winners[paths[x]] = winner = seconds.index(min(seconds))
            with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
                files.write_atomically(paths[x], _entry(paths[x].name, winner))
    chosen = {x: offered[x][n] for x, path in paths.items() if (n := winners[path]) is not None}
    return [chosen.get(x, BEST) for x in fusions]
