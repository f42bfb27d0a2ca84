"""Makes kernels of attention and its gradient that never store the scores.

`fusion/scores.py` finds the regions, `row_sums.py` and `score_rewrites.py` make them cheaper, and
`score_kernels.py` cuts them into kernels.
"""

import collections
import math
from collections.abc import Iterable

from jax_kiln.codegen.families.shared import attention
from jax_kiln.codegen.families.shared.attention.work import product_flops
from jax_kiln.codegen.fusion.row_sums import row_sums
from jax_kiln.codegen.fusion.score_kernels import ScoreKernel, ScoreKernels, predecessors
from jax_kiln.codegen.fusion.score_rewrites import by_reciprocal, unrounded, with_rounded_weights
from jax_kiln.codegen.fusion.scores import ScoreRegion, find_regions
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.passes.simplify.simplify import simplify_computation
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, remove_dead_code, rewrite
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.shape import picked

_RECOMPUTING = 4  # Times the cache that scores must take before products are worth doing twice.
_SHALLOW = 8  # A depth up to which a product costs no more than the work on its result.
_MOST_STORED_BYTES = 32 << 20


def _most_stored_bytes(region: ScoreRegion, target: Target) -> float:
    """Deep products cost a CPU more to do again, unless a mask lets it skip some of them."""
    if len({each.direction for each in region.consumers}) == 1:
        return target.cached_bytes
    first, most = next(iter(region.scores)), _RECOMPUTING * target.cached_bytes
    if isinstance(target, TileTarget) or any(x.opcode == "select" for x in region.scores):
        return most
    depth = math.prod(picked(first.operands[0].dims, first["numbers"][0]))
    return max(most, min(most * depth / _SHALLOW, _MOST_STORED_BYTES))


def _outgrows_the_cache(region: ScoreRegion, target: Target) -> bool:
    return 4 * next(iter(region.scores)).shape.size > _most_stored_bytes(region, target)


def _regions(computation: Computation, target: Target) -> list[ScoreRegion]:
    found = find_regions(computation, computation.users(), target)
    return [region for region in found if _outgrows_the_cache(region, target)]


def _sum_rows_from_results(computation: Computation, regions: list[ScoreRegion], _: Target) -> bool:
    users, places = computation.users(), {x: n for n, x in enumerate(computation.instructions)}
    sums = {x.total.instruction: x for each in regions for x in row_sums(each, users, places)}
    return rewrite(computation, lambda b, x: sums[x].from_result(b) if x in sums else None)


def _cheapen(computation: Computation, regions: list[ScoreRegion], target: Target) -> bool:
    """Only regions with a gradient need it: one pass finds a lone softmax in a way of its own."""
    regions = [x for x in regions if len({each.direction for each in x.consumers}) > 1]
    scores, users = {x for region in regions for x in region.scores}, computation.users()
    consumers = {x.instruction: x for region in regions for x in region.consumers}

    def cheaper(b: Builder, x: Instruction) -> Instruction | None:
        if x in consumers and isinstance(target, TileTarget):
            return with_rounded_weights(b, consumers[x], users)
        return (by_reciprocal(b, x) or unrounded(b, x)) if x in scores else None

    return bool(regions) and rewrite(computation, cheaper)


def _usable(plan: ScoreKernels, target: Target) -> dict[ScoreKernel, Instruction]:
    """With all its results, each kernel of the regions whose kernels the family all recognises."""
    fusions, refused = dict[ScoreKernel, Instruction](), set()
    known: dict[object, bool] = {}
    for kernel in plan.kernels:
        fusion = fusions[kernel] = plan.outline(kernel, kernel.consumers)
        if (structure := fusion.called[0].structure()) not in known:
            known[structure] = bool(attention.match(lower(fusion, target).nests[0], target))
        if not known[structure] or len(fusion.operands) > target.most_kernel_operands:
            refused.add(kernel.region)
    return {kernel: fusion for kernel, fusion in fusions.items() if kernel.region not in refused}


def _substitute(
    computation: Computation, plan: ScoreKernels, usable: dict[ScoreKernel, Instruction]
) -> None:
    """Puts the kernels in their consumers' places, each with only the results that are used."""
    before = collections.defaultdict(tuple, predecessors(computation))
    results = {
        kernel: {plan.tails[x.instruction][-1]: x for x in kernel.consumers} for kernel in usable
    }
    makers = {x: fusion for kernel, fusion in usable.items() for x in results[kernel]}
    roots = [*(x for x in computation.instructions if x.has_side_effect), computation.root]
    live = set(post_order(roots, lambda x: (*makers.get(x, x).operands, *before[x])))
    kept = [x for x in computation.instructions if x in live or x.opcode == "parameter"]
    replaced, fusions = dict[Instruction, Instruction](), []
    for kernel, own in results.items():
        if used := {x: consumer for x, consumer in own.items() if x in live}:
            fusions.append(fusion := plan.outline(kernel, used.values()))
            replaced |= zip(used, Builder(fusion.source).unpack(fusion), strict=True)

    def now(old: Iterable[Instruction]) -> list[Instruction]:
        return [replaced.get(x, x) for x in old]

    for x in (*kept, *fusions):
        x.operands, x.after = now(x.operands), tuple(now(x.after))
    computation.instructions = post_order(now(kept), lambda x: x.operands + now(before[x]))
    (computation.root,) = now([computation.root])
    remove_dead_code(computation)


def _note_work(fusion: Instruction, target: Target) -> None:
    """For the counts and the predicted time: how much of its ops' arithmetic it really does."""
    written = sum(OPS["dot"].flops(x) for x in fusion.called[0].instructions if x.opcode == "dot")
    if a := attention.match(lower(fusion, target).nests[0], target):
        fusion.attrs["executed"] = product_flops(a, next(attention.schedules(a))) / written


def _fuse(computation: Computation, target: Target) -> bool:
    if not {"dot", "reduce"} <= {x.opcode for x in computation.instructions}:
        return False
    regions, is_changed = _regions(computation, target), False
    for step in (_sum_rows_from_results, _cheapen):
        if regions and step(computation, regions, target):
            simplify_computation(computation)
            regions, is_changed = _regions(computation, target), True
    if not regions:
        return is_changed
    plan = ScoreKernels(computation, regions, computation.users())
    if usable := _usable(plan, target):
        _substitute(computation, plan, usable)
    for x in computation.instructions if isinstance(target, TileTarget) else ():
        if x.name == "attention_fusion":
            _note_work(x, target)
    return is_changed or bool(usable)


def fuse_attention(module: Module, target: Target) -> bool:
    return any([_fuse(each, target) for each in module.host_computations()])
