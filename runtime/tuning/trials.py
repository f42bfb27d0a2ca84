"""Times fusions by themselves, in each of some ways to schedule them."""

import collections
import math
import time
from collections.abc import Iterator, Mapping, Sequence

from jax_kiln.codegen.binary import Binary
from jax_kiln.codegen.compiler import AnyTarget, generate
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.planning import Way, lower_fusion, plan
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.gpu.cubins import those_that_compile
from jax_kiln.codegen.gpu.statements import translate
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.gpu.triton_compiler import TritonKernel
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.shape import Shape
from jax_kiln.runtime.loading.direct import Runner
from jax_kiln.runtime.loading.loader import loaded_program
from jax_kiln.runtime.loading.tallies import Tallies
from jax_kiln.runtime.native_calls import CData
from jax_kiln.runtime.tuning.timing import made_up_arguments
from jax_kiln.support.errors import KilnError
from jax_kiln.support.options import Options
from jax_kiln.support.store import Store

_FEWEST_RUNS, _MOST_RUNS = 2, 10
_PATIENCE_SECONDS = 0.02


def _trial(fusion: Instruction, target: AnyTarget, way: Way, store: Store) -> Binary:
    b = Builder(fusion.source)
    call = b.append(fusion.clone([b.parameter(x.shape) for x in fusion.operands]))
    call.name = fusion.name
    module = Module("trial", b.finish("trial", b.tuple(b.unpack(call))))
    module.parameter_layouts = {n: x.shape.minor_to_major for n, x in enumerate(call.operands)}
    module.result_layouts = {n: x.minor_to_major for n, x in enumerate(call.shape.leaves())}
    kernels = KernelTable(target, store=store)
    kernels.tuned = {kernels.digest(call): way}
    return generate(module, kernels, target, Dump(Options())).binary


def _best_seconds(runner: Runner, buffers: Sequence[CData]) -> float:
    """Of its kernels alone. On a GPU that is by the GPU's own clock."""
    tallies, times = Tallies(loaded_program(runner.program)), list[float]()
    deadline = time.perf_counter() + _PATIENCE_SECONDS
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() < deadline):
        runner.execute([buffers], None)
        times.append(sum(tallies.take().step_seconds.values()))
    return min(times)


def triton_kernels(fusion: Instruction, ways: list[Way], target: GpuTarget) -> list[TritonKernel]:
    kernel, name = lower_fusion(fusion, target), fusion.name.replace("-", "_")
    return [translate(name, [each.program for each in plan(kernel, target, way)]) for way in ways]


def _broken(
    offered: Mapping[Instruction, list[Way]], target: GpuTarget, store: Store
) -> set[tuple[Instruction, int]]:
    """Compiles them all at once, and the trials then find them in the store."""
    sources = {
        (x, number): source
        for x, ways in offered.items()
        for number, source in enumerate(triton_kernels(x, ways, target))
    }
    compiled = those_that_compile(list(sources.values()), target, store)
    return {key for key, source in sources.items() if source not in compiled}


def _operand_keys(fusion: Instruction) -> list[tuple[Shape, int]]:
    """Fusions share an operand of one shape, but one fusion's operands are all different."""
    shapes = [x.shape for x in fusion.operands]
    return [(shape, shapes[:n].count(shape)) for n, shape in enumerate(shapes)]


def time_all(
    offered: Mapping[Instruction, list[Way]], target: AnyTarget, store: Store
) -> Iterator[tuple[Instruction, list[float]]]:
    """The seconds of each way. One that does not compile, load or run takes for ever."""
    broken = _broken(offered, target, store) if offered and isinstance(target, GpuTarget) else set()
    uses = collections.Counter(key for x in offered for key in _operand_keys(x))
    uploaded: dict[tuple[Shape, int], CData] = {}
    for x, ways in offered.items():
        keys, seconds = _operand_keys(x), [math.inf] * len(ways)
        for number in (n for n in range(len(ways)) if (x, n) not in broken):
            try:
                runner = Runner(_trial(x, target, ways[number], store))
                for n, key in ((n, key) for n, key in enumerate(keys) if key not in uploaded):
                    uploaded[key] = runner.upload(made_up_arguments([key[0]])[0], n)
                seconds[number] = _best_seconds(runner, [uploaded[key] for key in keys])
            except KilnError:
                continue
        uses.subtract(keys)
        uploaded = {key: buffer for key, buffer in uploaded.items() if uses[key]}
        yield x, seconds
