"""Merges sums down the columns into a GPU kernel that goes through the same rows.

In a norm's gradient, those sums are the gradients of the scale and the bias. Apart, they would
have each row stored and read again. The family `column_sums` decides which merges it can build.
"""

from collections.abc import Iterator

from jax_kiln.codegen.analysis.dataflow import array_of
from jax_kiln.codegen.families import column_sums
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, remove_dead_code
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order

Users = dict[Instruction, list[Instruction]]


def _reduces(x: Instruction) -> bool:
    return x.opcode == "fusion" and x["kind"] == "kInput" and not x.after


def _summed_size(x: Instruction) -> int:
    """The number of elements, if it is a kernel whose results are sums down columns."""
    results = x.called[0].results if _reduces(x) else []
    if not results or any(y.opcode != "reduce" or y.shape.rank < 2 for y in results):
        return 0
    summed = results[0].operands[0].shape
    return 0 if summed.rank - 1 in results[0]["dimensions"] else summed.size


def _picks(fusion: Instruction, users: Users) -> dict[Instruction, int]:
    """The instructions that stand for its results, and which one each is."""
    return {x: x["index"] for x in users[fusion]} if fusion.shape.is_tuple else {fusion: 0}


def _neighbours(sums: Instruction, users: Users) -> Iterator[Instruction]:
    """Kernels that write or read one of its large operands, and can run at the same time."""
    large = [x for x in sums.operands if x.shape.size == _summed_size(sums)]
    near = [*(array_of(x).instruction for x in large), *(y for x in large for y in users[x])]

    def before(roots: list[Instruction]) -> list[Instruction]:
        return post_order(roots, lambda x: (*x.operands, *x.after))

    for rows in dict.fromkeys(x for x in near if _reduces(x) and not _summed_size(x)):
        others = [x for x in sums.operands if array_of(x).instruction is not rows]
        if rows not in before(others) and sums not in before([rows]):
            yield rows


def _merged(rows: Instruction, sums: Instruction, kept: list[int]) -> Instruction:
    """Its results are the `kept` ones of `rows`, and then those of `sums`."""
    b, own = Builder(rows.source), {x for x in sums.operands if array_of(x).instruction is rows}
    operands = [x for x in dict.fromkeys(rows.operands + sums.operands) if x not in own]
    inside = {x: b.parameter(x.shape) for x in operands}
    made = b.unpack(b.inline(rows.called[0], [inside[x] for x in rows.operands]))
    inside |= {x: made[array_of(x).leaf] for x in own}
    totals = b.unpack(b.inline(sums.called[0], [inside[x] for x in sums.operands]))
    fused = b.finish("fused", b.tuple([*(made[n] for n in kept), *totals]))
    remove_dead_code(fused)
    fusion = Instruction("fusion", fused.root.shape, operands, dict(rows.attrs), (fused,), b.source)
    fusion.name = rows.name
    return fusion


def _merge(computation: Computation, sums: Instruction, target: Target) -> bool:
    users = computation.users()
    pinned = {computation.root, *(y for x in computation.instructions for y in x.after)}
    for rows in () if sums in pinned else _neighbours(sums, users):
        picks = {x: n for x, n in _picks(rows, users).items() if users[x] != [sums]}
        if not picks or not pinned.isdisjoint([rows, *_picks(rows, users)]):
            continue
        kept = sorted(set(picks.values()))
        fusion = _merged(rows, sums, kept)
        if not any(column_sums.match(nest, target) for nest in lower(fusion, target).nests):
            continue
        results = Builder(fusion.source).unpack(fusion)
        replaced = {x: results[kept.index(n)] for x, n in picks.items()}
        replaced |= {x: results[len(kept) + n] for x, n in _picks(sums, users).items()}
        for x in computation.instructions:
            x.operands = [replaced.get(each, each) for each in x.operands]
        listed = (replaced.get(x, x) for x in computation.instructions)
        computation.instructions = post_order(listed, lambda x: (*x.operands, *x.after))
        remove_dead_code(computation)
        return True
    return False


def fuse_column_sums(module: Module, target: Target, policy: str = "model") -> bool:
    if not isinstance(target, TileTarget) or policy == "never":
        return False
    found = [(c, x) for c in module.host_computations() for x in c.instructions if _summed_size(x)]
    return any([_merge(computation, sums, target) for computation, sums in found])
