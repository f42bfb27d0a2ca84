"""Makes one kernel of `softmax(scores(q @ k)) @ v`, which never stores the scores.

It does so only where nothing else uses them, so not in a training step that keeps them.
"""

import math

from jax_kiln.codegen.kernel.attention import find_attention
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.passes.simplify import splat_source, splat_value
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.dtypes import F32
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order
from jax_kiln.hlo.op import Family
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.reduction import identity, monoid

_RESHUFFLES = ("convert", "reshape", "transpose")
_MOVES = ("broadcast", "convert", "iota", "reshape", "slice", "transpose")
_MOST_MEMBERS = 64

Users = dict[Instruction, list[Instruction]]


def _unconverted(x: Instruction) -> Instruction:
    while x.opcode == "convert" and x.operands[0].dtype.is_float and x.dtype.bits >= 16:
        x = x.operands[0]
    return x


def _folded(x: Instruction, opcode: str, dim: int) -> Instruction | None:
    """The array, if `x` spreads its reduction by `opcode` along `dim` back over that dimension."""
    others = [d for d, size in enumerate(x.dims) if d != dim and size > 1]
    if x.opcode != "broadcast" or [d for d in x["dimensions"] if x.dims[d] > 1] != others:
        return None
    total = x.operands[0]
    while (total := _unconverted(total)).opcode != "reduce":
        unbounded = [each for each in total.operands if splat_value(each) != -math.inf]
        if total.opcode not in ("reshape", "maximum") or len(unbounded) != 1:
            return None
        total = unbounded[0]
    source, init = total.operands[0], splat_value(total.operands[-1])
    is_plain = monoid(total.called[0]) == opcode and init == identity(opcode, total.dtype)
    fits = total["dimensions"] == (dim,) and source.dims == x.dims
    return _unconverted(source) if is_plain and fits else None


def _scores_of(weights: Instruction, dim: int) -> Instruction | None:
    """s, if `weights` is the softmax of s along `dim`."""
    ratio = _unconverted(weights)
    if ratio.opcode == "reshape":  # `@` drops a batch of one.
        (whole,), ending = ratio.operands, ratio.dims[dim:]
        is_same_row = whole.dims[-len(ending) :] == ending
        scores = _scores_of(whole, len(whole.dims) - len(ending)) if is_same_row else None
        return scores and Builder(ratio.source).reshape(scores, ratio.dims)
    if ratio.opcode != "divide":
        return None
    powers, total = ratio.operands
    if powers.opcode != "exponential" or _folded(total, "add", dim) is not powers:
        return None
    if (shifted := powers.operands[0]).opcode != "subtract":
        return None
    scores, top = shifted.operands
    return scores if _folded(top, "maximum", dim) is _unconverted(scores) else None


def _product_under(
    scores: Instruction, target: Target
) -> tuple[Instruction, set[Instruction]] | None:
    """The one product that the scores are made of, and the steps from it to them."""

    def inputs(x: Instruction) -> list[Instruction]:
        is_step = OPS[x.opcode].family is Family.ELEMENTWISE or x.opcode in ("reshape", "transpose")
        return x.operands if is_step else []

    reached = post_order([scores], inputs)
    products = [x for x in reached if x.opcode == "dot" and target.is_tiled(x)]
    if len(products) != 1 or len(reached) > _MOST_MEMBERS:
        return None
    steps = set(products)
    for each in reached:
        if steps.intersection(inputs(each)):
            steps.add(each)
    return products[0], steps


def _between(last: Instruction, firsts: set[Instruction]) -> set[Instruction]:
    return set(post_order([last], lambda x: () if x in firsts else x.operands))


def _is_cheap(x: Instruction, patience: int = 8) -> bool:
    """Whether to compute `x` again in the kernel: a move, a scaling, or a mask made of nothing."""
    if x.opcode in _MOVES or (x.opcode == "constant" and not x.dims):
        return True
    if x.opcode == "multiply" and any(map(splat_source, x.operands)):
        return True
    is_elementwise = OPS[x.opcode].family is Family.ELEMENTWISE and patience > 0
    return is_elementwise and all(_is_cheap(each, patience - 1) for each in x.operands)


def _outgrows_the_cache(scores: Instruction, dim: int, target: Target) -> bool:
    """With enough rows for threads to share."""
    own_cache_bytes, _ = target.bandwidths[1]
    return scores.shape.nbytes > own_cache_bytes and scores.shape.size >= 48 * scores.dims[dim]


def _outlined(root: Instruction, members: set[Instruction]) -> Instruction:
    b, inside, operands = Builder(root.source), dict[Instruction, Instruction](), []
    for x in post_order([root], lambda x: x.operands if x in members or _is_cheap(x) else ()):
        if x in members or _is_cheap(x):
            inside[x] = b.append(x.clone([inside[each] for each in x.operands]))
        else:
            inside[x] = b.parameter(x.shape)
            operands.append(x)
    fused = b.finish("fused", inside[root])
    fusion = Instruction("fusion", root.shape, operands, {"kind": "kCustom"}, (fused,), root.source)
    fusion.name = "attention_fusion"
    return fusion


def _attention(last: Instruction, users: Users, target: Target) -> Instruction | None:
    """The fusion that ends in `last`: the second product, or moves of its result."""
    moves, second = [], last
    while second.opcode in _RESHUFFLES and len(users[second.operands[0]]) == 1:
        moves.append(second)
        second = second.operands[0]
    if second.opcode != "dot" or not target.is_tiled(second) or second.dtype.wide.bits != 32:
        return None
    for side, weights in enumerate(second.operands):
        inner = second["numbers"][side]
        scores = _scores_of(weights, inner[0]) if len(inner) == 1 else None
        if scores is None or not (found := _product_under(scores, target)):
            continue
        between = _between(weights, found[1])
        is_rounded = any(x.dtype is not F32 for x in between)
        if not target.is_gpu and (is_rounded or not _outgrows_the_cache(scores, inner[0], target)):
            continue
        private = {
            x for x in between if x.shape.size == scores.shape.size and x.opcode != "broadcast"
        } | found[1]
        inside = between | private | {second}
        if any(user not in inside for x in private for user in users.get(x, ())):
            continue
        root = second.clone([scores if n == side else x for n, x in enumerate(second.operands)])
        root.opcode, root.attrs["side"] = "softmax-dot", side
        members = {root, *found[1]}
        for move in reversed(moves):
            members.add(root := move.clone([root]))
        fusion = _outlined(root, members)
        nests = lower(fusion, target).nests
        if len(nests) == 1 and find_attention(nests[0], nests[0].values()):
            return fusion
    return None


def _fuse(computation: Computation, target: Target) -> bool:
    if not any(x.opcode == "exponential" for x in computation.instructions):
        return False
    users = computation.users()

    def fuse(b: Builder, x: Instruction) -> Instruction | None:
        goes_on = len(users[x]) == 1 and users[x][0].opcode in ("convert", "reshape", "transpose")
        fusion = None if goes_on else _attention(x, users, target)
        if fusion:
            users[fusion] = users[x]
        return fusion and b.append(fusion)

    return rewrite(computation, fuse)


def fuse_attention(module: Module, target: Target) -> bool:
    return any([_fuse(each, target) for each in module.host_computations()])
