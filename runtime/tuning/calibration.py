"""Measures this machine, for the cost model."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax_kiln import protos
from jax_kiln.codegen.compiler import Compilation, generate
from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.pipeline import optimize
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.fingerprint import fingerprint
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.ops.contraction import DotNumbers
from jax_kiln.hlo.shape import Shape
from jax_kiln.protos import Message
from jax_kiln.runtime.tuning.performance import find_target
from jax_kiln.runtime.tuning.tables import CALIBRATION_VERSION
from jax_kiln.runtime.tuning.timing import best_seconds
from jax_kiln.support import machine
from jax_kiln.support.options import Options

_ROUNDS = 3  # A busy spell of the machine would spoil all of one round's runs of a program.
_PATIENCE_SECONDS = 0.01
_SHORTEST_RUN = 1e-3  # Shorter work is repeated within the program, so that calling it is nothing.
_GEMMS = (  # A type, a batch, and the sides of the matrices.
    ("f32", 1, (8, 20, 64, 256, 1024)),
    ("f32", 24, (12, 48, 192)),
    ("f64", 1, (12, 64, 512)),
)
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
# After these passes a trip would launch nothing, and its arrays would stay in registers or a cache.
_JOINING_TRIPS = ("fuse_loops", "tile_time")

Body = Callable[..., Instruction]


class Bench:
    """Times a function of some arrays, as it runs in a loop of a compiled program."""

    def __init__(self) -> None:
        self.options = Options(calibration="none", num_threads=Options.read().num_threads)
        self.target = find_target("native", self.options)
        self._compiled: dict[str, Compilation] = {}
        self._best: dict[int, float] = {}

    def compile(
        self, body: Body, shapes: Sequence[Shape], trips: int, devices: int = 1
    ) -> Compilation:
        """`body` gets its own last result too. The barrier keeps it from leaving the loop."""

        def step(b: Builder, _: Instruction, *state: Instruction) -> list[Instruction]:
            arrays = b.unpack(b.make("opt-barrier", [b.tuple(state)]))
            return [*state[:-1], body(b, *arrays)]

        b = Builder()
        arrays = [b.parameter(shape) for shape in shapes[:-1]]
        result = b.repeat(trips, [*arrays, b.zeros(shapes[-1])], step)[-1]
        module = Module("bench", b.finish("bench", result), replicas=devices)
        if (key := fingerprint(module)) not in self._compiled:
            kernels, dump = KernelTable(self.target), Dump(self.options)
            optimize(module, kernels, Timer(self.target), dump, self.options, _JOINING_TRIPS)
            self._compiled[key] = generate(module, kernels, self.target, dump)
        return self._compiled[key]

    def seconds(self, body: Body, shapes: Sequence[Shape], guess: float, devices: int = 1) -> float:
        """The best of all the times that it has been asked."""
        trips = max(math.ceil(_SHORTEST_RUN / guess), 2 if guess > 5e-3 else 8)
        compiled = self.compile(body, shapes, trips, devices)
        seconds = best_seconds(compiled.binary, _PATIENCE_SECONDS) / trips
        self._best[id(compiled)] = min(seconds, self._best.get(id(compiled), math.inf))
        return self._best[id(compiled)]

    def gemm_seconds(self, dtype_name: str, batch: int, m: int, n: int, k: int) -> float:
        dtype, numbers = dtypes.BY_NAME[dtype_name], DotNumbers((2,), (1,), (0,), (0,))

        def product(b: Builder, x: Instruction, y: Instruction, _: Instruction) -> Instruction:
            return b.make("dot", [x, y], Shape(dtype), numbers=numbers, precision="default")

        shapes = [Shape(dtype, (batch, *dims)) for dims in ((m, k), (k, n), (m, n))]
        return self.seconds(product, shapes, 1e-7 + batch * m * n * k / 5e10)


def _doubled(b: Builder, x: Instruction, _: Instruction) -> Instruction:
    return b.apply("add", x, x)


def _overheads(bench: Bench, out: Message) -> None:
    # The loop's counter is a kernel too.
    out.launch_seconds = bench.seconds(_doubled, [Shape(F32, (8,))] * 2, 1e-8) / 2


def _arithmetic(bench: Bench, out: Message) -> None:
    def functions(b: Builder, x: Instruction, _: Instruction) -> Instruction:
        return b.apply("multiply", b.apply("add", x, x), b.apply("exponential", x))

    sizes, times, efforts = (1 << 16, 1 << 18), [], []
    for size in sizes:
        shapes = [Shape(F32, (size,))] * 2
        times.append(bench.seconds(functions, shapes, size * 1e-9))
        compiled = bench.compile(functions, shapes, 2)
        found = map(compiled.kernels.work, compiled.kernels.fusions)
        cycles = max(each.cycles for each in found if each)
        efforts.append(cycles / cpu_target().core.vector_cycles * bench.target.lanes)
    out.operations_per_second = efforts[-1] / times[-1]
    out.fork_seconds = min(max(times[0] - efforts[0] / out.operations_per_second, 1e-6), 2e-5)


def _memory(capacity: int, nbytes: int, bench: Bench, out: Message) -> None:
    seconds = bench.seconds(_doubled, [Shape(F32, (nbytes // 8,))] * 2, nbytes / 1e11)
    is_shared = nbytes > 1 << 18  # A smaller kernel gets only one thread.
    rate = nbytes / seconds * (1 if is_shared else out.threads)
    out.memory.add(bytes=capacity, bytes_per_second=rate)


def _sort(bench: Bench, out: Message) -> None:
    def ordered(b: Builder, x: Instruction, _: Instruction) -> Instruction:
        less = b.function("less", [Shape(F32)] * 2, lambda b, x, y: b.compare(x, "LT", y, True))
        return b.make("sort", [x], called=[less], dimension=1)

    shape = Shape(F32, (16, 1 << 14))
    seconds = bench.seconds(ordered, [shape] * 2, 1e-3)
    out.element_seconds["sort"] = seconds * out.threads / shape.size


def _gemm(dtype: str, sizes: tuple[int, ...], bench: Bench, out: Message) -> None:
    (batch, m, n, k), seconds = sizes, bench.gemm_seconds(dtype, *sizes)
    out.gemms.add(dtype=dtype, batch=batch, m=m, n=n, k=k, seconds=seconds)


def _collective(opcode: str, devices: int, nbytes: int, bench: Bench, out: Message) -> None:
    def exchanged(b: Builder, x: Instruction, _: Instruction) -> Instruction:
        if opcode == "collective-permute":
            return b.make(opcode, [x], pairs=tuple((n, (n + 1) % devices) for n in range(devices)))
        called = [b.binary_function("add", F32)] * ("reduce" in opcode)
        along: dict[str, Any] = {} if opcode == "all-reduce" else {"dimension": 0}
        return b.make(opcode, [x], called=called, groups=(tuple(range(devices)),), **along)

    b, operand = Builder(), Shape(F32, (nbytes // 4,))
    shapes = [operand, exchanged(b, b.parameter(operand), b.parameters[0]).shape]
    seconds = bench.seconds(exchanged, shapes, 5e-6 + nbytes / 5e9, devices)
    out.collectives.add(opcode=opcode, devices=devices, bytes=nbytes, seconds=seconds)


def _steps(threads: int) -> list[Callable[[Bench, Message], None]]:
    l1, l2, l3 = map(machine.cache_bytes, (1, 2, 3))
    levels = [(l1 * threads, l1 // 2), (l2 * threads, l2 * threads // 2)]
    levels += [(size, size * 3 // 4) for size in (l3 // 8, l3 // 2, l3) if size > l2 * threads]
    levels.append((0, min(max(4 * l3, 64 << 20), 256 << 20)))
    gemms = [
        (dtype, (batch, *sizes))
        for dtype, batch, sides in _GEMMS
        for sizes in itertools.product(sides, repeat=3)
    ]
    transfers = itertools.product(_COLLECTIVES, (2, 4, 8), (1 << 10, 1 << 17, 1 << 22))
    return [
        _overheads,
        _arithmetic,
        _sort,
        *(functools.partial(_memory, *level) for level in levels),
        *(functools.partial(_gemm, *gemm) for gemm in gemms),
        *(functools.partial(_collective, *transfer) for transfer in transfers),
    ]


def calibrate(report: Callable[[int, int], None] = lambda done, total: None) -> Message:
    bench = Bench()
    steps = _steps(bench.target.threads)
    for rounds_done in range(_ROUNDS):
        out = protos.Calibration(format_version=CALIBRATION_VERSION, threads=bench.target.threads)
        for done, step in enumerate(steps, start=rounds_done * len(steps) + 1):
            step(bench, out)
            report(done, _ROUNDS * len(steps))
    return out
