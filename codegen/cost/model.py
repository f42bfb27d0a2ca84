"""Times in seconds, from a roofline over the target's cache levels."""

import hashlib
import math
from collections.abc import Callable

from jax_kiln.codegen.cost.counts import count_fusion
from jax_kiln.codegen.kernel.ir import Kernel, stride
from jax_kiln.codegen.target import Target
from jax_kiln.hlo.ir import Computation, Instruction, Module
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import DONES, group_size, transfer_kind

_SORT_WORK = 200  # Per element. Sorting is scalar code, where one step costs a whole vector's time.
_STRIDED_PENALTY = 3


def compute_seconds(target: Target, operations: float) -> float:
    return operations / target.operations_per_second


def memory_seconds(target: Target, nbytes: float) -> float:
    """The time to stream `nbytes` through the smallest level that holds them."""
    return nbytes / next(rate for size, rate in target.bandwidths if nbytes <= size)


def work_seconds(target: Target, x: Instruction) -> float:
    """One op's arithmetic alone."""
    op, size = OPS[x.opcode], x.shape.leaves()[0].size
    if target.is_tiled(x):
        return op.flops(x) / target.matrix_flops_per_second
    work = _SORT_WORK if x.opcode in ("argsort", "sort") else op.work(x)
    return compute_seconds(target, max(work * size, op.flops(x)))


def access_seconds(target: Target, kernel: Kernel) -> float:
    """A kernel's loads and stores, when vectors run along whichever axis suits them best."""
    streaming = [memory_seconds(target, x.size * x.dtype.itemsize) for x in kernel.buffers]
    total = 0.0
    for nest in kernel.nests:
        values = nest.values()
        offsets = [(x.attr.buffer, x.args[0]) for x in values if x.op == "load"]
        offsets += [(store.buffer, store.offset) for store in nest.stores]
        strided = (
            sum(streaming[n] for n, offset in offsets if stride(offset, axis) not in (-1, 0, 1))
            for axis in values
            if axis.op == "axis"
        )
        total += sum(streaming[n] for n, _ in offsets) + _STRIDED_PENALTY * min(strided, default=0)
    return total


def transfer_seconds(target: Target, kind: str, nbytes: float, members: int) -> float:
    """For a collective or a copy between memories, of an operand with `nbytes` on each device."""
    others = (members - 1) / members
    rounds, share = {
        "all-gather": (1, members - 1),
        "all-reduce": (2, 2 * others),
        "all-to-all": (1, others),
        "reduce-scatter": (1, others),
    }.get(kind, (1, 1))
    seconds = rounds * target.link_seconds + share * nbytes / target.link_bandwidth
    if kind == "all-reduce":  # A small one is a gather, and then a kernel.
        return min(seconds, transfer_seconds(target, "all-gather", nbytes, members))
    return seconds


def fusion_seconds(target: Target, fusion: Instruction) -> float:
    compute = sum(work_seconds(target, each) for each in fusion.called[0].instructions)
    memory = memory_seconds(target, count_fusion(fusion).bytes_accessed)
    return target.launch_seconds + max(compute, memory)


def timing_key(x: Instruction) -> str:
    """Equal for instructions that do the same work, so that a measured time can be reused."""
    x = x.operands[0] if x.opcode in DONES else x
    shapes, callees = [each.shape for each in x.operands], [each.structure() for each in x.called]
    described = transfer_kind(x) or x.opcode, shapes, x.attrs, callees
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


Seconds = Callable[[Instruction], float]


class Timer:
    """The time of an instruction in a fused program. A loop of unknown length counts once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._totals: dict[Computation, float] = {}

    def total(self, computation: Computation) -> float:
        if computation not in self._totals:
            self._totals[computation] = sum(map(self, computation.instructions))
        return self._totals[computation]

    def __call__(self, x: Instruction) -> float:
        target = self.target
        if x.opcode == "fusion":
            return fusion_seconds(target, x)
        if x.opcode == "conditional":
            return max(map(self.total, x.called))
        if x.opcode == "while":
            trips: int = x.attrs.get("trips", 1)
            return trips * (self.total(x.called[1]) + target.launch_seconds)
        if x.opcode == "custom-call":
            return memory_seconds(target, sum(each.shape.nbytes for each in (x, *x.operands)))
        if kind := transfer_kind(x):
            return transfer_seconds(target, kind, x.operands[0].shape.nbytes, group_size(x))
        return 0.0


def module_seconds(target: Target, module: Module) -> float:
    """Infinite where there is no bound: a loop of unknown length, or a custom call."""
    for computation in module.host_computations():
        for x in computation.instructions:
            if x.opcode == "custom-call" or (x.opcode == "while" and "trips" not in x.attrs):
                return math.inf
    return Timer(target).total(module.entry)
