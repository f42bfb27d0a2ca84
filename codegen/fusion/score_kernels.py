"""Deals a score region's consumers out to kernels, each of which recomputes the scores.

Consumers share a kernel if they sum in the same direction, and need no more of each other than
statistics of their own rows.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from jax_kiln.codegen.analysis.splats import splat_source
from jax_kiln.codegen.expansions.factors import is_narrowing
from jax_kiln.codegen.fusion.scores import Consumer, ScoreRegion, Users
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Computation, Instruction, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.shape import picked, placed

_MOVES = ("broadcast", "convert", "iota", "reshape", "slice", "transpose")
_RESHUFFLES = ("convert", "reshape", "transpose")


@dataclasses.dataclass(eq=False)
class ScoreKernel:
    region: ScoreRegion
    direction: int
    consumers: list[Consumer] = dataclasses.field(default_factory=list)
    bits: int = 0
    """One for each of its consumers."""
    needs: int = 0
    """The bits of the consumers that they depend on."""


def _is_transparent(x: Instruction) -> bool:
    """Whether a kernel can compute it from a statistic that it has just found."""
    is_move = x.opcode in ("broadcast", "reshape", "transpose")
    return is_move or OPS[x.opcode].category is Category.ELEMENTWISE


def _is_generated(x: Instruction, patience: int = 8) -> bool:
    """Whether it is made from nothing, or from smaller arrays, as masks are."""
    if x.opcode in ("broadcast", "iota") or (x.opcode == "constant" and not x.dims):
        return True
    is_step = _is_transparent(x) and patience > 0 and bool(x.dims)
    return is_step and all(_is_generated(each, patience - 1) for each in x.operands)


def _is_cheap(x: Instruction) -> bool:
    """Not a narrowing: the kernel reads its factors many times, so they are stored narrow."""
    if is_narrowing(x):
        return _is_generated(x)
    is_scaling = x.opcode == "multiply" and any(map(splat_source, x.operands))
    return not x.after and (x.opcode in _MOVES or is_scaling or _is_generated(x))


def predecessors(computation: Computation) -> dict[Instruction, tuple[Instruction, ...]]:
    """What must come before each instruction though no data flows, side effects included."""
    before = {x: x.after for x in computation.instructions}
    effects = [x for x in computation.instructions if x.has_side_effect]
    for earlier, later in itertools.pairwise(effects):
        before[later] += (earlier,)
    return before


class ScoreKernels:
    def __init__(
        self, computation: Computation, regions: Iterable[ScoreRegion], users: Users
    ) -> None:
        self.kernels: list[ScoreKernel] = []
        self.needs: dict[Instruction, int] = {}
        """For each instruction, a bit for each consumer that it is or depends on."""
        consumers = {
            each.instruction: (region, each) for region in regions for each in region.consumers
        }
        self.tails = {x: tail_of(x, users) for x in consumers}
        """Each consumer, and the moves after it that its kernel does in storing it."""
        self._stored = {tail[-1] for tail in self.tails.values()}
        stored: dict[Instruction, int] = collections.defaultdict(int)  # Needed through memory.
        for x, before in predecessors(computation).items():
            region, consumer = consumers.get(x, (None, None))
            self.needs[x] = 0
            for n, each in enumerate((*x.operands, *before)):
                is_direct = (
                    n == consumer.side if consumer else _is_transparent(x) and n < len(x.operands)
                )
                self.needs[x] |= self.needs[each]
                stored[x] |= stored[each] if is_direct else self.needs[each]
            if region and consumer:
                bit = self._place(region, consumer, stored[x])
                self.needs[x] |= bit
                stored[x] |= bit * (x.opcode == "dot")

    def _closure(self, bits: int) -> int:
        """With all that the kernels of these consumers need."""
        before = 0
        while bits != before:
            before = bits
            for kernel in reversed(self.kernels):
                bits |= kernel.bits | kernel.needs if bits & kernel.bits else 0
        return bits

    def _place(self, region: ScoreRegion, consumer: Consumer, stored: int) -> int:
        """Returns the consumer's new bit."""
        needs = self.needs[consumer.instruction]
        bit = 1 << sum(len(x.consumers) for x in self.kernels)
        alike = (x for x in self.kernels if (x.region, x.direction) == (region, consumer.direction))
        able = [x for x in alike if not self._closure(stored | needs & ~x.bits) & x.bits]
        if not able:
            self.kernels += (able := [ScoreKernel(region, consumer.direction)])
        able[-1].consumers.append(consumer)
        able[-1].bits |= bit
        able[-1].needs |= needs
        return bit

    def outline(self, kernel: ScoreKernel, results: Collection[Consumer]) -> Instruction:
        """A fusion whose operands are still the old instructions."""
        own = {each.instruction for each in kernel.consumers}

        def is_inside(x: Instruction) -> bool:
            if x in own or x in kernel.region.scores:
                return True
            return x not in self._stored and (_is_cheap(x) or bool(self.needs[x] & kernel.bits))

        roots = [each.instruction for each in results]
        b, inside, operands = Builder(roots[-1].source), dict[Instruction, Instruction](), []
        for x in post_order(roots, lambda x: x.operands if is_inside(x) else ()):
            if is_inside(x):
                inside[x] = b.append(x.clone([inside[each] for each in x.operands]))
            else:
                inside[x] = b.parameter(x.shape)
                operands.append(x)
        made = [
            _result(b, each, inside[each.instruction], self.tails[each.instruction])
            for each in results
        ]
        fused = b.finish("fused", b.one_or_tuple(made))
        fusion = Instruction(
            "fusion", fused.root.shape, operands, {"kind": "kCustom"}, (fused,), b.source
        )
        fusion.name = "attention_fusion"
        return fusion


def tail_of(x: Instruction, users: Users) -> list[Instruction]:
    """`x`, and if it is a product, the moves and narrowings that are all that follows it."""
    tail = [x]
    while x.opcode == "dot" and len(following := users[tail[-1]]) == 1:
        (step,) = following
        if step.opcode not in _RESHUFFLES or step.after or step.dtype.bits > tail[-1].dtype.bits:
            break
        tail += following
    return tail


def _result(
    b: Builder, consumer: Consumer, x: Instruction, tail: Sequence[Instruction]
) -> Instruction:
    """The end of `tail`, by way of a `copy` whose rows are in the same order for all consumers."""
    kept = [dim for dim in range(len(consumer.dimensions)) if dim not in consumer.folded]
    batch: Sequence[int] = ()
    if x.opcode == "dot":
        batch, free, _ = x["numbers"].roles(consumer.side, len(consumer.dimensions))
        kept = [*batch, *free]
    runs = [run for dim in kept for run in consumer.dimensions[dim]]
    sizes, keys = [run.size for run in runs], [-run.stride for run in runs]
    features = x.shape.size // math.prod(sizes)
    place = sum(len(consumer.dimensions[dim]) for dim in batch) if consumer.side else len(runs)
    sizes.insert(place, features)
    keys.insert(place, 0)
    order, dims = sorted(range(len(keys)), key=keys.__getitem__), x.dims
    for each in tail:
        x = b.convert(x, each.dtype)
    rows = b.reshape(b.transpose(b.reshape(x, sizes), order), (x.shape.size // features, features))
    x = b.reshape(b.make("copy", [rows]), picked(sizes, order))
    x = b.reshape(b.transpose(x, placed(range(len(order)), order)), dims)
    for each in tail:
        x = (
            b.transpose(x, each["dimensions"])
            if each.opcode == "transpose"
            else b.reshape(x, each.dims)
        )
    return x
