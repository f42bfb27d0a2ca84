"""Merges sums down the columns into a GPU kernel that goes through the same rows.

In a norm's gradient, those sums are the gradients of the scale and the bias. Apart, they would
have each row stored and read again. The family `column_sums` decides which merges it can build.
"""

import collections
from collections.abc import Iterator

from jax_kiln.codegen.analysis.dataflow import array_of
from jax_kiln.codegen.families.gpu import column_sums
from jax_kiln.codegen.kernel.lowering import lower
from jax_kiln.codegen.target import Target, TileTarget
from jax_kiln.hlo.builder import Builder, remove_dead_code
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order


def _reduces(x: Instruction) -> bool:
    return x.opcode == "fusion" and x["kind"] == "kInput" and not x.after


def _summed_size(x: Instruction) -> int:
    """The number of elements, if it is a kernel whose results are sums down columns."""
    results = x.called[0].results if _reduces(x) else []
    if not results or any(y.opcode != "reduce" or y.shape.rank < 2 for y in results):
        return 0
    summed = results[0].operands[0].shape
    return 0 if summed.rank - 1 in results[0]["dimensions"] else summed.size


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


class _Merger:
    """Keeps a computation's users and order up to date, so a merge visits only what is near."""

    def __init__(self, computation: Computation, target: Target) -> None:
        self.target = target
        self.users = collections.defaultdict[Instruction, dict[Instruction, None]](dict)
        self.places: dict[Instruction, tuple[int, ...]] = {}
        """They sort operands first. Longer tuples make room between two places."""
        for n, x in enumerate(computation.instructions):
            self._add(x, (n,))
        self.pinned = {computation.root, *(y for x in computation.instructions for y in x.after)}

    def _add(self, x: Instruction, place: tuple[int, ...]) -> None:
        self.places[x] = place
        for operand in x.operands:
            self.users[operand][x] = None

    def _remove(self, x: Instruction) -> None:
        del self.places[x]
        for operand in x.operands:
            self.users[operand].pop(x, None)

    def _picks(self, fusion: Instruction) -> dict[Instruction, int]:
        """The instructions that stand for its results, and which one each is."""
        return {x: x["index"] for x in self.users[fusion]} if fusion.shape.is_tuple else {fusion: 0}

    def _neighbours(self, sums: Instruction) -> Iterator[Instruction]:
        """Kernels that write or read one of its large operands."""
        large = [x for x in sums.operands if x.shape.size == _summed_size(sums)]
        readers = (y for x in large for y in sorted(self.users[x], key=self.places.__getitem__))
        near = dict.fromkeys([*(array_of(x).instruction for x in large), *readers])
        return (x for x in near if _reduces(x) and not _summed_size(x))

    def _between(self, rows: Instruction, sums: Instruction) -> list[Instruction] | None:
        """What must move ahead of the earlier one for both to run there. None if they cannot."""
        earlier, later = sorted((rows, sums), key=self.places.__getitem__)

        def inputs(x: Instruction) -> Iterator[Instruction]:
            others = (y for y in x.operands if x is not sums or array_of(y).instruction is not rows)
            return (y for y in (*others, *x.after) if self.places[y] >= self.places[earlier])

        needed = post_order([later], inputs)[:-1]
        return None if earlier in needed else needed

    def _replace(
        self, rows: Instruction, sums: Instruction, fusion: Instruction, kept: list[int]
    ) -> None:
        results = Builder(fusion.source).unpack(fusion)
        of_rows, of_sums = self._picks(rows), self._picks(sums)
        replaced = {x: results[kept.index(n)] for x, n in of_rows.items() if n in kept}
        replaced |= {x: results[len(kept) + n] for x, n in of_sums.items()}
        for x in {sums, rows, *of_rows, *of_sums}:
            self._remove(x)
        for old, new in replaced.items():
            for user in self.users.pop(old, {}):
                user.operands = [replaced.get(x, x) for x in user.operands]
                self.users[new][user] = None
        for n, x in enumerate(results):
            self._add(x, (*self.places[fusion], n))

    def merge(self, sums: Instruction) -> bool:
        is_free = self.pinned.isdisjoint([sums, *self._picks(sums)])
        for rows in self._neighbours(sums) if is_free else ():
            picks = self._picks(rows)
            kept = sorted({n for x, n in picks.items() if list(self.users[x]) != [sums]})
            if not kept or not self.pinned.isdisjoint([rows, *picks]):
                continue
            if (needed := self._between(rows, sums)) is None:
                continue
            fusion = _merged(rows, sums, kept)
            if any(column_sums.match(x, self.target) for x in lower(fusion, self.target).nests):
                place = min(self.places[rows], self.places[sums])
                self.places |= {x: (*place, n) for n, x in enumerate(needed)}
                self._add(fusion, (*place, len(needed)))
                self._replace(rows, sums, fusion, kept)
                return True
        return False


def _fuse(computation: Computation, target: Target) -> bool:
    found = [x for x in computation.instructions if _summed_size(x)]
    merger = _Merger(computation, target) if found else None
    if not merger or not any([merger.merge(sums) for sums in found]):
        return False
    computation.instructions = sorted(merger.places, key=merger.places.__getitem__)
    remove_dead_code(computation)
    return True


def fuse_column_sums(module: Module, target: Target, policy: str = "model") -> bool:
    if not isinstance(target, TileTarget) or policy == "never":
        return False
    return any([_fuse(each, target) for each in module.host_computations()])
