"""Horizontal fusion: lets short kernels that are independent of each other share a launch.

Such a kernel takes a GPU about as long as starting it does. The result is a fusion of fusions, each
of which keeps its own loop programs and gets a range of the blocks. This pass comes last, so it
must keep every order that the reuse of memory relies on.
"""

import collections
import dataclasses
from collections.abc import Collection

from jax_kiln.codegen.analysis.dataflow import (
    Liveness,
    Output,
    inputs_of,
    is_given,
    is_plumbing,
    made_by,
    overwritten_inputs,
    result_homes,
)
from jax_kiln.codegen.analysis.memories import host_arrays
from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.hlo.builder import Builder
from jax_kiln.hlo.ir import Computation, Instruction, Module, post_order
from jax_kiln.hlo.op import Category
from jax_kiln.hlo.ops import OPS

_MOST_KERNELS = 16
_MOST_BUFFERS = 200  # A launch's parameters may take 4 KiB.
_MOST_INSTRUCTIONS = 1200  # Triton's time grows faster than a kernel's size.
_MOST_NEW_BYTES = 64 << 20  # Of temporaries, which are all alive at once.
_LONGEST = 16  # Times the cost of a launch.
_LONGEST_PRODUCT = (
    8  # A larger one takes all of a multiprocessor for each block, even a tiny one's.
)
_LONGEST_TINY = 2  # Small enough to join any launch, even with a product's threads and registers.
_FARTHEST = 32  # Launches that a kernel may move ahead of.
_PLAIN, _PRODUCT, _TINY = "plain", "product", "tiny"


@dataclasses.dataclass
class _Launch:
    kind: object
    """Kernels of one kind need about as many threads and registers. Nothing joins None."""
    steps: list[Instruction]
    new_bytes: int

    def can_take(self, other: "_Launch") -> bool:
        steps, kinds = self.steps + other.steps, {self.kind, other.kind} - {_TINY}
        if None in kinds or len(kinds) > 1 or len(steps) > _MOST_KERNELS:
            return False
        return (
            sum(len(x.operands) + len(x.shape.leaves()) for x in steps) <= _MOST_BUFFERS
            and sum(len(x.called[0].instructions) for x in steps) <= _MOST_INSTRUCTIONS
            and self.new_bytes + other.new_bytes <= _MOST_NEW_BYTES
        )

    def take(self, other: "_Launch") -> None:
        self.kind = other.kind if self.kind == _TINY else self.kind
        self.steps += other.steps
        self.new_bytes += other.new_bytes


def _kind(x: Instruction, kernels: KernelTable, is_repeated: bool) -> object:
    if x.opcode != "fusion" or x["kind"] == "kCustom" or not x.shape.nbytes:
        return None
    target, members = kernels.target, x.called[0].instructions
    launches = Timer(target)(x) / target.launch_seconds
    is_whole = any(OPS[y.opcode].category is Category.WHOLE and not _is_update(y) for y in members)
    is_product = any(map(target.is_tiled, members))
    if launches > _LONGEST:  # In a loop, it is a kind of its own, which still takes guests.
        return x if is_repeated and not is_whole and not is_product else None
    if is_product:
        return _PRODUCT if launches <= _LONGEST_PRODUCT else None
    if is_whole:
        return max((each.warps for each in kernels.first_programs(x)), default=None)
    return _TINY if launches <= _LONGEST_TINY else _PLAIN


def _is_update(x: Instruction) -> bool:
    return x.opcode in ("dynamic-update-slice", "scatter")


def _launches(
    computation: Computation, homes: dict[int, Output], kernels: KernelTable, is_repeated: bool
) -> list[_Launch]:
    """Each kernel goes into the first launch that comes after all that it must follow."""
    liveness = Liveness(computation, kernels.may_share)
    results = list(map(liveness.chain, computation.results))
    memory = {results[number]: home for number, home in homes.items()}
    loops = (x for x in computation.instructions if x.opcode == "while")
    # These are all alive at once anyway.
    lasting = {*results, *(liveness.chain(y) for x in loops for y in inputs_of(x))}
    pinned = {y for x in computation.instructions if x.after for y in (x, *x.after)}
    launches, first_open = list[_Launch](), 0
    after_write, after_read = (collections.defaultdict[Output, int](int) for _ in range(2))
    for x in computation.instructions:
        if is_given(x) or is_plumbing(x):
            continue
        made = [liveness.chains[array] for array in made_by(x)]
        reads = [memory.get(chain, chain) for chain in map(liveness.chain, inputs_of(x))]
        writes = [memory.get(chain, chain) for chain in made]
        new_bytes = sum(y.shape.nbytes for y in made if y.instruction is x and y not in lasting)
        own = _Launch(None if x in pinned else _kind(x, kernels, is_repeated), [x], new_bytes)
        waits = [*(after_write[y] for y in reads + writes), *(after_read[y] for y in writes)]
        places = range(max(first_open, len(launches) - _FARTHEST, *waits), len(launches))
        place = next((n for n in places if launches[n].can_take(own)), len(launches))
        if place < len(launches):
            launches[place].take(own)
        else:
            launches.append(own)
        after_read.update({y: max(after_read[y], place + 1) for y in reads})
        after_write.update(dict.fromkeys(writes, place + 1))
        if x.opcode != "fusion":  # Transfers have been placed with care, and loops use much memory.
            first_open = place + 1
    return launches


def _joined(fusions: list[Instruction]) -> Instruction:
    """A fusion whose operands are still the old instructions."""
    b, operands = Builder(fusions[0].source), list[Instruction]()
    results, aliases = list[Instruction](), list[tuple[int, int]]()
    for x in fusions:
        aliases += ((len(results) + k, len(operands) + n) for k, n in overwritten_inputs(x).items())
        operands += x.operands
        inner = b.append(x.clone([b.parameter(each.shape) for each in x.operands]))
        inner.name = x.name
        results += b.unpack(inner)
    fused = b.finish("joined", b.tuple(results))
    attrs = {"kind": "kCustom", "aliases": tuple(aliases)}
    fusion = Instruction("fusion", fused.root.shape, operands, attrs, (fused,), b.source)
    fusion.name = "joined_fusion"
    return fusion


def _join(computation: Computation, launches: list[_Launch]) -> bool:
    if all(len(each.steps) == 1 for each in launches):
        return False
    users, b, steps = computation.users(), Builder(), []
    replaced: dict[Instruction, Instruction] = {}
    for launch in launches:
        steps.append(step := _joined(launch.steps) if launch.steps[1:] else launch.steps[0])
        elements = iter(b.unpack(step))
        for x in launch.steps if launch.steps[1:] else ():
            own = [next(elements) for _ in x.shape.leaves()]
            replaced[x] = b.tuple(own) if x.shape.is_tuple else own[0]
            picks = (y for y in users[x] if y.opcode == "get-tuple-element")
            replaced |= {y: own[y["index"]] for y in picks}
    for x in (*computation.instructions, *steps):
        x.operands = [replaced.get(each, each) for each in x.operands]
    computation.root = replaced.get(computation.root, computation.root)
    in_order = [*computation.parameters, *steps, computation.root]
    computation.instructions = post_order(in_order, lambda x: (*x.operands, *x.after))
    return True


def join_launches(module: Module, kernels: KernelTable, policy: str = "model") -> bool:
    if not kernels.target.joins_programs or policy == "never" or host_arrays(module):
        return False
    loops = (x for x in module.host_instructions() if x.opcode == "while")
    alternating: dict[Computation, Collection[int]] = {
        x.called[1]: x.attrs.get("alternating", ()) for x in loops
    }
    is_changed = False
    for computation, homes in result_homes(module).items():
        shared = {n: x for n, x in homes.items() if n not in alternating.get(computation, ())}
        is_changed |= _join(
            computation, _launches(computation, shared, kernels, computation in alternating)
        )
    return is_changed
