"""Turns a kernel into the source of one Triton function."""

from jax_kiln.codegen.gpu.attention import emit_attention
from jax_kiln.codegen.gpu.gemm import emit_gemm
from jax_kiln.codegen.gpu.nests import Body, NestEmitter
from jax_kiln.codegen.gpu.primitives import pointer_type
from jax_kiln.codegen.gpu.target import GpuTarget
from jax_kiln.codegen.gpu.tiles import indented
from jax_kiln.codegen.gpu.triton_compiler import TritonKernel
from jax_kiln.codegen.kernel.attention import find_attention
from jax_kiln.codegen.kernel.ir import Kernel, Nest
from jax_kiln.codegen.kernel.products import find_product
from jax_kiln.support.errors import Internal

_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra import libdevice"""


def _emit_nest(nest: Nest, target: GpuTarget, prefix: str) -> Body:
    if attention := find_attention(nest, nest.values()):
        return emit_attention(nest, attention, prefix)
    values = nest.values()
    if any(x.op == "dot" and x.attr.is_softmax for x in values):
        raise Internal("A fusion that was attention no longer looks like it.")
    product = find_product(nest, values)
    if product and sum(value.op in ("reduce", "dot") for value in values) == 1:
        return emit_gemm(nest, product, target, prefix)
    return NestEmitter(nest, target, prefix).emit()


def emit_kernel(name: str, kernel: Kernel, target: GpuTarget) -> tuple[TritonKernel, int]:
    """Also returns the number of programs.

    Several nests share one launch, each with its own range.
    """
    is_single = len(kernel.nests) == 1
    bodies = [
        _emit_nest(nest, target, "v" if is_single else f"n{n}v")
        for n, nest in enumerate(kernel.nests)
    ]
    lines, programs = ["program = tl.program_id(0)"], 0
    for body in bodies:
        programs += body.programs
        if is_single:
            lines += body.lines
        else:
            lines += [f"if (program >= 0) & (program < {body.programs}):", *indented(body.lines)]
            lines.append(f"program -= {body.programs}")
    parameters = ", ".join(f"p{n}" for n in range(len(kernel.buffers)))
    function = "\n".join(["@triton.jit", f"def {name}({parameters}):", *indented(lines)])
    helpers = (helper for body in bodies for helper in body.helpers)
    source = "\n\n\n".join([_IMPORTS, *helpers, function]) + "\n"
    types = tuple(pointer_type(buffer.dtype) for buffer in kernel.buffers)
    warps = max((b.warps for b in bodies), default=1)
    stages = max((b.stages for b in bodies), default=1)
    return TritonKernel(name, source, types, warps, stages), programs
