"""Makes one kernel of a loop whose steps are small, or are small for each lane of a batch.

The `recurrence` family decides which those are. The fusion updates large arrays in place, and takes
the rest of the state by value.
"""

from jax_kiln.codegen.analysis.dataflow import Liveness, Output, inputs_of, made_by
from jax_kiln.codegen.analysis.memories import host_arrays
from jax_kiln.codegen.cost.repeats import repeats_in
from jax_kiln.codegen.families.shared import recurrence
from jax_kiln.codegen.families.shared.recurrence.schedule import MOST_STEP_WORK
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.loops.lowering import LoopKernel, steps_in
from jax_kiln.codegen.passes.memory.insert_copies import insert_copies
from jax_kiln.codegen.passes.parallel.share_loops import STEPS_WITHOUT_CALLS, has_independent_trips
from jax_kiln.codegen.target import Target, VectorTarget
from jax_kiln.hlo.builder import Builder, rewrite
from jax_kiln.hlo.ir import Computation, Instruction, Module

_WHOLE_KERNELS = "argsort eliminate fft-rows grid merge-pairs sort-keys sort-rows while".split()
_MOST_KERNELS = 400
_FEWEST_TRIPS = 4
_LONG_TRIP = 2000  # Ops. Beside so many, the calls of a few kernels cost next to nothing.
_MOST_COPIED = 128  # Elements.


def _outlined(loop: Instruction) -> Instruction:
    b, inputs, body = Builder(loop.source), inputs_of(loop), loop.called[1]
    inner = b.append(loop.clone([b.tuple([b.parameter(x.shape) for x in inputs])]))
    changing = made_by(loop)
    fused = b.finish("fused", b.tuple([b.element(inner, array.leaf) for array in changing]))
    chains = Liveness(body, lambda *_: False)
    aliases = tuple(
        (result, x.leaf)
        for result, x in enumerate(changing)
        if x.shape.size > _MOST_COPIED
        and chains.chain(body.results[x.leaf]) == Output(body.parameters[0], x.leaf)
    )
    fusion = Instruction(
        "fusion",
        fused.root.shape,
        inputs,
        {"kind": "kCustom", "aliases": aliases},
        (fused,),
        loop.source,
    )
    fusion.name = "while_fusion"
    return fusion


def _rules_out(x: Instruction, target: Target) -> bool:
    """What the family would refuse, seen without the cost of lowering the loop."""
    is_total = x.opcode == "reduce" and x.shape.leaves()[0].size == 1
    is_large_total = is_total and x.operands[0].shape.size > MOST_STEP_WORK // 4
    return is_large_total or x.opcode in _WHOLE_KERNELS or target.is_tiled(x)


def _is_for_sharing(loop: Instruction, target: Target) -> bool:
    """Whether threads could share its trips. Fusing changes rounding, so it must not count them."""
    is_long = sum(repeats_in(loop.called[1]).values()) >= _LONG_TRIP
    return is_long and isinstance(target, VectorTarget) and has_independent_trips(loop, target)


def _is_candidate(loop: Instruction, kernels: KernelTable) -> bool:
    steps = steps_in(loop)
    fusions = [x for x in steps if x.opcode == "fusion"]
    members = (x for fusion in fusions for x in fusion.called[0].instructions)
    if any(x.opcode not in STEPS_WITHOUT_CALLS for x in steps) or any(
        _rules_out(x, kernels.target) for x in members
    ):
        return False
    is_long = loop.attrs.get("trips", _FEWEST_TRIPS) >= _FEWEST_TRIPS
    has_state = any(x.shape.nbytes for x in made_by(loop))
    has_room = len(loop.shape.elements) <= kernels.target.most_kernel_operands
    return is_long and has_state and has_room and len(fusions) <= _MOST_KERNELS


def _fuse(computation: Computation, kernels: KernelTable) -> bool:
    """Outer loops come first, since they take their inner ones with them."""

    def fuse(b: Builder, x: Instruction) -> Instruction | None:
        if x.opcode == "get-tuple-element" and x.operands[0].opcode == "tuple":
            return b.element(x.operands[0], x["index"])
        if (
            x.opcode != "while"
            or not _is_candidate(x, kernels)
            or _is_for_sharing(x, kernels.target)
        ):
            return None
        kernel = kernels.kernel(fusion := _outlined(x))
        assert isinstance(kernel, LoopKernel)
        if not recurrence.match(kernel.program, kernels.target):
            return None
        results = dict(
            zip((array.leaf for array in made_by(x)), b.unpack(b.append(fusion)), strict=True)
        )
        return b.tuple([results.get(n, each) for n, each in enumerate(fusion.operands)])

    is_changed = rewrite(computation, fuse, ["while"])
    inner = [
        callee
        for x in computation.instructions
        if x.opcode in ("while", "conditional")
        for callee in x.called
    ]
    return any([is_changed, *(_fuse(callee, kernels) for callee in inner)])


def fuse_loops(module: Module, kernels: KernelTable, policy: str = "model") -> bool:
    has_loops = any(x.opcode == "while" for x in module.host_instructions())
    if (
        not has_loops
        or policy == "never"
        or host_arrays(module)
        or not _fuse(module.entry, kernels)
    ):
        return False
    insert_copies(module, kernels.may_share)  # State taken by value no longer shares its memory.
    return True
