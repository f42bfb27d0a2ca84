"""Tiles a stencil's loop in time: each trip becomes one kernel that does several steps.

That pays where the arrays do not fit in the threads' caches, but a few rows of each step do. The
`wavefront` family writes the kernel. It computes the same bits as the steps would one by one.
"""

import functools

from jax_kiln.codegen.analysis.dataflow import (
    is_plumbing,
    made_by,
    overwritten_inputs,
    replace_results,
)
from jax_kiln.codegen.families.cpu.wavefront import rings_of
from jax_kiln.codegen.loops.lowering import loop_in
from jax_kiln.codegen.loops.stencils import NoStencil, lower_stencil
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, copy_of, rewrite_all
from jax_kiln.hlo.dtypes import S32
from jax_kiln.hlo.ir import Instruction, Module
from jax_kiln.hlo.shape import Shape, tuple_shape

_FEWEST_STEPS, _MOST_STEPS = 3, 16
_MOST_KERNELS, _MOST_UNROLLED = 24, 8
_MOST_REPEATED = 0.15  # Of a thread's rows.


def _stepped(b: Builder, loop: Instruction, state: list[Instruction], steps: int) -> Instruction:
    """A fusion that runs the body `steps` times. Its results are the parts that change."""
    shape, body = tuple_shape([*loop.shape.elements, Shape(S32)]), copy_of(loop.called[1])
    body.parameters[0].shape, ending = shape, Builder(loop.source)
    ending.instructions = body.instructions
    count = ending.apply("add", ending.element(body.parameters[0], len(state)), 1)
    replace_results(ending, body, [*body.results, count])
    test = b.function("test", [shape], lambda b, x: b.compare(b.unpack(x)[-1], "LT", steps))

    def run(inner: Builder, *parameters: Instruction) -> Instruction:
        start = inner.tuple([*parameters, inner.full(0, S32)])
        own = inner.make("while", [start], called=[test, body], trips=steps, wavefront=True)
        own.shape = shape
        return inner.tuple([inner.element(own, x.leaf) for x in made_by(loop)])

    fused = b.function("fused", loop.shape.elements, run)
    fusion = Instruction("fusion", fused.root.shape, state, {"kind": "kCustom"}, (fused,), b.source)
    fusion.name = "stencil_fusion"
    return b.append(fusion)


def _advanced(b: Builder, loop: Instruction, x: Instruction, steps: int) -> Instruction:
    state = b.unpack(x)
    changed = b.unpack(_stepped(b, loop, state, steps))
    results = dict(zip((array.leaf for array in made_by(loop)), changed, strict=True))
    return b.tuple([results.get(n, each) for n, each in enumerate(state)])


def _room(target: VectorTarget) -> tuple[int, int]:
    """The bytes that a thread can count on, in its own cache and in the shared one."""
    own = target.cached_bytes // target.threads_per_core
    return own * 2 // 3, target.shared_cache_bytes // 2 // target.threads


def _most_steps(loop: Instruction, target: VectorTarget) -> int:
    """That the cache has room for, without repeating too many rows."""
    fusion = _stepped(Builder(), loop, loop.operands[0].operands, _FEWEST_STEPS)
    try:
        kernel = lower_stencil(fusion, loop_in(fusion) or loop, target)
    except NoStencil:
        return 0
    if not kernel.lag:
        return 0
    made = sum(x.rows * x.pitch * y.shape.dtype.part.itemsize for y, x in rings_of(kernel).items())
    unchanged = (loop.shape.nbytes - fusion.shape.nbytes) // kernel.rows * kernel.lag
    own, shared = (nbytes // (made + unchanged) - 1 for nbytes in _room(target))
    fitting = own if own >= _FEWEST_STEPS else shared
    repeated = int(_MOST_REPEATED * kernel.rows / target.threads / kernel.lag) + 1
    return min(fitting, repeated, loop["trips"], _MOST_STEPS)


def _is_plain(x: Instruction) -> bool:
    if x.opcode != "fusion" or x.has_side_effect:
        return False
    return not any(y.opcode in ("while", "grid") for y in x.called[0].instructions)


def _tile(b: Builder, loop: Instruction, target: VectorTarget) -> Instruction | None:
    if loop.opcode == "get-tuple-element" and loop.operands[0].opcode == "tuple":
        return b.element(loop.operands[0], loop["index"])
    if loop.opcode != "while" or loop.attrs.get("trips", 0) < _FEWEST_STEPS:
        return None
    steps = (x for x in loop.called[1].instructions if not is_plumbing(x))
    fusions = [x for x in steps if x.opcode not in ("parameter", "constant")]
    if len(fusions) > _MOST_KERNELS or not all(map(_is_plain, fusions)):
        return None
    made = sum(x.shape.nbytes for x in fusions if not overwritten_inputs(x))
    if loop.shape.nbytes + made <= target.threads * sum(_room(target)):
        return None
    if (most := _most_steps(loop, target)) < _FEWEST_STEPS:
        return None
    # A count that divides the trips needs no second kernel for the rest.
    even = (n for n in range(most, max(most // 2, _FEWEST_STEPS) - 1, -1) if not loop["trips"] % n)
    trips, rest = divmod(loop["trips"], count := next(even, most))
    start = _advanced(b, loop, loop.operands[0], rest) if rest else loop.operands[0]
    if trips <= _MOST_UNROLLED:  # A loop would begin by copying its state.
        return functools.reduce(lambda x, n: _advanced(b, loop, x, n), [count] * trips, start)
    body = b.function("steps", [loop.shape], lambda inner, x: _advanced(inner, loop, x, count))
    outer = b.make("while", [start], called=[loop.called[0], body], trips=trips)
    outer.shape = loop.shape
    return outer


def tile_time(module: Module, target: Target, policy: str = "model") -> bool:
    if not isinstance(target, VectorTarget) or policy == "never":
        return False
    return rewrite_all(module, functools.partial(_tile, target=target), ["while"])
