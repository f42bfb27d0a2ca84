"""Turns a kernel into functions `void (ptr args, i64 task, ptr scratch)`."""

from typing import NamedTuple

from jax_kiln.codegen.cpu.attention import emit_attention
from jax_kiln.codegen.cpu.gemm import emit_gemm
from jax_kiln.codegen.cpu.llvm import Unit
from jax_kiln.codegen.cpu.nests import NestEmitter, PlannedNest
from jax_kiln.codegen.cpu.scratch import Scratch
from jax_kiln.codegen.cpu.sort import emit_sort
from jax_kiln.codegen.cpu.target import CpuTarget
from jax_kiln.codegen.kernel.attention import find_attention
from jax_kiln.codegen.kernel.ir import Kernel, Nest, needs_wide_indices, volume
from jax_kiln.codegen.kernel.products import find_product
from jax_kiln.codegen.kernel.regions import is_arithmetic
from jax_kiln.support import interrupts

KERNEL_PARAMETERS = "ptr %args, i64 %task, ptr %scratch"
_SOFTMAX_INSTRUCTIONS = 35


class Entry(NamedTuple):
    """A function to call once for each task, in any order and on any threads."""

    name: str
    tasks: int
    scratch_bytes: int
    instructions: float
    """About how many it runs, apart from those of a tiled product or a sort."""


def _emit_nest(unit: Unit, name: str, nest: Nest, target: CpuTarget) -> Entry:
    interrupts.check()
    f, values = unit.function(name, "void", KERNEL_PARAMETERS), nest.values()
    e = NestEmitter(f, "i64" if needs_wide_indices(values) else "i32", target)
    scratch = Scratch(e)
    sorts = [x for x in values if x.op == "result" and x.args[0].op == "argsort"]
    instructions = 0.0
    if sorts:
        tasks = emit_sort(e, nest, sorts[0], scratch)
    elif attention := find_attention(nest, values):
        tasks = emit_attention(e, nest, attention, scratch)
        scores = volume((*attention.batch, *attention.rows, *attention.positions))
        instructions = _SOFTMAX_INSTRUCTIONS * scores / target.lanes
    elif product := find_product(nest, values):
        tasks = emit_gemm(e, nest, product, scratch)
        epilogue = [x for x in values if is_arithmetic(x) and x.number > product.result.number]
        instructions = len(epilogue) * volume(nest.grid) / target.lanes
    else:
        plan = PlannedNest(nest, target)
        tasks, instructions = plan.divide(), plan.schedule.instructions
        e.emit(plan)
    f.do("ret void")
    return Entry(name, tasks, scratch.nbytes, instructions)


def emit_kernel(unit: Unit, name: str, kernel: Kernel, target: CpuTarget) -> list[Entry]:
    return [
        _emit_nest(unit, f"{name}_{n}" if n else name, nest, target)
        for n, nest in enumerate(kernel.nests)
    ]
