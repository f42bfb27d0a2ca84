"""Transfers as exchanges of plain bytes, which is all that the runtime does.

A reduction is an exchange and then a kernel. So it works for any type and any reducer, and always
folds in the order of the group.
"""

import functools
import itertools
from typing import NamedTuple

from jax_kiln import protos
from jax_kiln.codegen.host.buffers import ALIGNMENT
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Instruction
from jax_kiln.hlo.ops.collectives import group_size, groups_of, transfer_kind
from jax_kiln.hlo.ops.reduction import monoid
from jax_kiln.hlo.shape import Shape
from jax_kiln.hlo.sharding import Groups
from jax_kiln.protos import Message
from jax_kiln.support.errors import InvalidArgument
from jax_kiln.support.integers import ceil_div, round_up

SEND, GATHER, ALL_TO_ALL = protos.Exchange.SEND, protos.Exchange.GATHER, protos.Exchange.ALL_TO_ALL

_MOST_BYTES_IN_ONE_ROUND = 256 << 10  # Copying more takes longer than meeting a second time.
_MOST_LENDERS = 16


def _exchange(pattern: int, groups: Groups, part_bytes: int, **details: object) -> Message:
    listed = [{"replica_ids": group} for group in groups]
    return protos.Exchange(pattern=pattern, groups=listed, part_bytes=part_bytes, **details)


def check_members(x: Instruction, device_count: int) -> None:
    """The runtime trusts the numbers in an exchange."""
    for device in itertools.chain(*groups_of(x)):
        if not 0 <= device < device_count:
            raise InvalidArgument(
                f"The {transfer_kind(x)} from {x.source} names device {device}, "
                f"but the program runs on {device_count}."
            )


def plain_exchange(x: Instruction, device_count: int) -> Message:
    kind, nbytes = transfer_kind(x), x.operands[0].shape.nbytes
    if kind == "all-gather":
        return _exchange(GATHER, x["groups"], nbytes)
    if kind == "all-to-all":
        return _exchange(ALL_TO_ALL, x["groups"], nbytes // group_size(x))
    if kind == "collective-broadcast":
        return _exchange(SEND, tuple((group[0], *group) for group in x["groups"]), nbytes)
    to_itself = tuple((device, device) for device in range(device_count))
    return _exchange(SEND, x.attrs.get("pairs", to_itself), nbytes)


class Reduction(NamedTuple):
    """Each device collects one part from every member of its group, and folds them."""

    collect: Message
    part: Shape
    members: int
    finish: Message | None
    """Shares the folded parts, or only tells lenders that they have been read."""

    @property
    def shares_parts(self) -> bool:
        return self.finish is not None and self.finish.part_bytes > 0

    @property
    def staging_bytes(self) -> int:
        """The collected parts, after the folded one if that is not yet the result."""
        return self.members * self.part.nbytes + self.folded_bytes

    @property
    def folded_bytes(self) -> int:
        return round_up(self.part.nbytes, ALIGNMENT) * self.shares_parts


def plan_reduction(x: Instruction, target: Target) -> Reduction | None:
    if transfer_kind(x) not in ("all-reduce", "reduce-scatter"):
        return None
    whole, groups, members = x.operands[0].shape, x["groups"], group_size(x)
    part = Shape(x.dtype, (ceil_div(whole.size, members),))
    is_all = transfer_kind(x) == "all-reduce"
    is_small = whole.nbytes * (members if is_all else 1) <= _MOST_BYTES_IN_ONE_ROUND
    if is_all and is_small:
        collect = _exchange(GATHER, groups, whole.nbytes)
        return Reduction(collect, Shape(x.dtype, (whole.size,)), members, None)
    lends = target.shares_memory and not is_small and members <= _MOST_LENDERS
    collect = _exchange(ALL_TO_ALL, groups, part.nbytes, whole_bytes=whole.nbytes, lends=lends)
    if is_all:
        finish = _exchange(GATHER, groups, part.nbytes, whole_bytes=whole.nbytes)
        return Reduction(collect, part, members, finish)
    return Reduction(collect, part, members, _exchange(GATHER, groups, 0) if lends else None)


def describe_reduction(x: Instruction, plan: Reduction, target: int, fold_binding: int) -> None:
    """Lets a network that has reductions of its own take the place of the plan."""
    if reducer := monoid(x.called[0]):
        whole = plan.collect.reduction
        whole.reducer, whole.element_type = reducer, x.dtype.name
        whole.count, whole.is_scattered = x.operands[0].shape.size, transfer_kind(x) != "all-reduce"
        whole.target, whole.fold_binding = target, fold_binding
        whole.replaces_next = plan.finish is not None


def folding_fusion(x: Instruction, plan: Reduction) -> Instruction:
    """Its operands are the parts one by one if they may be lent, and else all in one array."""
    b, (reducer,), (size,) = Builder(x.source), x.called, plan.part.dims
    if plan.collect.lends:
        parts = [b.parameter(plan.part) for _ in range(plan.members)]
    else:
        collected = b.parameter(Shape(x.dtype, (plan.members * size,)))
        parts = [b.slice(collected, 0, n * size, (n + 1) * size) for n in range(plan.members)]
    if x.dtype.is_float and (opcode := monoid(reducer)):
        reducer = b.binary_function(opcode, x.dtype.wide)
        parts = [b.convert(each, x.dtype.wide) for each in parts]
    total = functools.reduce(lambda left, right: b.map(reducer, [left, right])[0], parts)
    fused = b.finish("fused", b.convert(total, x.dtype))
    fusion = Instruction("fusion", plan.part, b.parameters, {"kind": "kLoop"}, (fused,), x.source)
    fusion.name = "fold_fusion"
    return fusion
