"""On a CPU with many threads, computes a product's factor once, if many tasks would each do that.

A task packs the panels that it needs, and computes them on the way. With more threads the blocks
are smaller, and more tasks need each panel.
"""

import math

from jax_kiln.codegen.cost.model import memory_seconds, work_seconds
from jax_kiln.codegen.families.cpu import packed_product
from jax_kiln.codegen.families.cpu.packed_product.schedule import enough_tasks
from jax_kiln.codegen.fusion.outlining import outline
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.passes.parallel.share_loops import rewrite_outside_shared_loops
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.contraction import Dot

_REASON = "many of a product's tasks would each compute it"
_SMALLEST_SIDE = 32  # Of a task's block.
_LEAST_GAIN = 0.1  # Of the product's time.


def _summing(fusion: Instruction, target: Target) -> object:
    """What decides the order of its product's sums, and so their bits."""
    (nest, *others) = lower(fusion, target).nests
    if others or not (packed := packed_product.match(nest, target)):
        return None
    depths = [axis.extent for axis in packed.product.k]
    return depths, packed.product.precision, next(packed_product.schedules(packed)).block_depth


def _worth_storing(dot: Instruction, side: int, target: VectorTarget) -> Instruction | None:
    """The last arithmetic behind one of its factors."""
    op, x = OPS["dot"], dot.operands[side]
    assert isinstance(op, Dot)
    while x.opcode in ("broadcast", "pad", "reshape", "transpose"):
        x = x.operands[0]
    if OPS[x.opcode].category is not Category.ELEMENTWISE:
        return None
    batch, m, n, _ = op.sizes(dot)
    own, other = (n, m) if side else (m, n)
    repeats = min(math.sqrt(enough_tasks(target) / batch * other / own), other / _SMALLEST_SIDE)
    once = sum(work_seconds(target, each) for each in post_order([x], lambda y: y.operands))
    saved = (repeats - 1) * once - 2 * memory_seconds(target, x.shape.nbytes)
    saved -= target.threads * target.team_seconds(target.threads)
    return x if saved > _LEAST_GAIN * op.flops(dot) / target.matrix_flops_per_second else None


def _copied(b: Builder, x: Instruction, known: dict[Instruction, Instruction]) -> Instruction:
    for each in post_order([x], lambda y: () if y in known else y.operands):
        if each not in known:
            known[each] = b.append(each.clone([known[y] for y in each.operands]))
    return known[x]


def _with_stored(b: Builder, fusion: Instruction, factors: list[Instruction]) -> Instruction:
    (fused,) = fusion.called

    def computing(x: Instruction, given: list[Instruction]) -> Instruction:
        def body(b: Builder, *args: Instruction) -> Instruction:
            return _copied(b, x, dict(zip([*fused.parameters, *factors], args, strict=False)))

        return outline(b, given, body, _REASON)

    stored = [computing(x, fusion.operands) for x in factors]
    product = computing(fused.root, [*fusion.operands, *stored])
    product.name, product.attrs = fusion.name, fusion.attrs
    return product


def share_factors(module: Module, target: Target) -> bool:
    def share(b: Builder, x: Instruction) -> Instruction | None:
        if x.opcode != "fusion" or x["kind"] != "kOutput" or "aliases" in x.attrs:
            return None
        dot, *others = filter(target.is_tiled, x.called[0].instructions)
        if others or dot.opcode != "dot" or not isinstance(target, VectorTarget):
            return None
        factors = [y for side in (0, 1) if (y := _worth_storing(dot, side, target))]
        if not factors or not (before := _summing(x, target)):
            return None
        changed = _with_stored(trial := Builder(x.source), x, list(dict.fromkeys(factors)))
        if _summing(changed, target) != before:  # The bits would depend on the threads.
            return None
        return [*map(b.append, trial.instructions)][-1]

    return rewrite_outside_shared_loops(module, share, target)
