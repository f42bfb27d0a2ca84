"""Translates `Matmul` into calls of microkernels. Its three matrices are all in memory."""

from jax_kiln.codegen.cost.vectors import CACHE_LINE
from jax_kiln.codegen.cpu.expressions import ExpressionEmitter
from jax_kiln.codegen.cpu.microkernel import Ahead, Microkernel, Strides
from jax_kiln.codegen.kernel.blocks import uniform_stride
from jax_kiln.codegen.kernel.substitution import builder_of, substitute
from jax_kiln.codegen.kernel.values import Constant, Load, volume
from jax_kiln.codegen.llvm.writer import scalar_type
from jax_kiln.codegen.loops.ir import STEPS_IN_A_LANE, Matmul
from jax_kiln.codegen.target import VectorTarget
from jax_kiln.hlo.scalar import Value
from jax_kiln.support.integers import ceil_div


def _offset(element: Value) -> Value:
    assert isinstance(element, Load)
    return element.offset


def _start(e: ExpressionEmitter, s: Matmul, element: Value) -> str:
    """A pointer to the first element that is not skipped."""
    assert isinstance(element, Load)
    origin = dict.fromkeys((*s.m, *s.k, s.n), builder_of(element).index(0))
    (corner,) = substitute([element.offset], origin)
    corner += s.skipped * (uniform_stride(element.offset, s.k) or 0)
    return e.f.advance(e.buffer(element.buffer), scalar_type(element.dtype), e.value(corner).base)


def emit_matmul(e: ExpressionEmitter, s: Matmul, target: VectorTarget) -> None:
    f, dtype, height = e.f, s.result.dtype, volume(s.m)
    lanes, packing = target.lanes_of(dtype), s.precision if s.precision in STEPS_IN_A_LANE else ""
    extension = target.product_extension(packing) if dtype.itemsize >= 4 else ""
    ways = (s.a, s.m), (s.a, s.k), (s.b, s.k), (s.result, s.m)
    strides = Strides(*(uniform_stride(_offset(x), axes) or 0 for x, axes in ways))
    depth, adds = e.value(volume(s.k) - s.skipped).base, e.value(s.adds).name
    starts = [_start(e, s, each) for each in (s.a, s.b, s.result)]
    tiles, rest = divmod(height, s.rows)
    ahead = Ahead()
    if s.ahead:
        ahead = Ahead(_start(e, s, s.ahead), uniform_stride(_offset(s.ahead), s.k) or 0)
    # Where nothing is added to, the last tile can overlap, which needs no second microkernel.
    never_adds = isinstance(s.adds, Constant) and not s.adds.literal
    last = s.rows if rest and never_adds else rest
    for first, rows, count in ((0, s.rows, tiles), (height - last, last, 1)):
        if rows:
            lines = ceil_div(lanes * s.vectors * dtype.itemsize, CACHE_LINE * tiles)
            lines *= bool(s.ahead) and rows == s.rows
            kernel = Microkernel(dtype, lanes, rows, s.vectors, strides, lines, packing, extension)
            lower = [
                f.advance(start, scalar_type(dtype), first * int(down))
                for start, down in zip(starts, (strides.a_row, 0, strides.c_row), strict=True)
            ]
            kernel.call(f, lower, depth, count, adds, ahead)
