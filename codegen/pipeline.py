"""The passes, in order."""

from collections.abc import Callable, Collection
from typing import Any

from jax_kiln.codegen import integrity
from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.target import FEWEST_FOR_MORE_KERNELS, Target, TileTarget
from jax_kiln.hlo.ir import CONTROL_FLOW, Module
from jax_kiln.hlo.ops import OPS
from jax_kiln.hlo.ops.collectives import TRANSFERS
from jax_kiln.hlo.ops.sizes import SIZE_OPS
from jax_kiln.hlo.verifier import verify
from jax_kiln.support import interrupts, lazy, progress
from jax_kiln.support.errors import Internal, InvalidArgument, bug
from jax_kiln.support.options import Options

Run = Callable[[Module], bool]
Condition = Callable[[Module, Collection[str]], bool]
"""Of a module, and the opcodes in it."""


def _opcodes(module: Module) -> set[str]:
    return {x.opcode for each in module.computations() for x in each.instructions}


def _has(*opcodes: str) -> Condition:
    return lambda module, present: any(each in present for each in opcodes)


def _has_all(*opcodes: str) -> Condition:
    return lambda module, present: all(each in present for each in opcodes)


def _given(fact: object) -> Condition:
    return lambda module, present: bool(fact)


def _is_partitioned(module: Module, present: Collection[str]) -> bool:
    return module.partitions > 1


def _has_dynamic_sizes(module: Module, present: Collection[str]) -> bool:
    return module.lacks_size_vectors or any(each in present for each in SIZE_OPS)


def _has_loops_and_products(module: Module, present: Collection[str]) -> bool:
    return "while" in present and ("dot" in present or "convolution" in present)


def _has_stacking_loops(module: Module, present: Collection[str]) -> bool:
    return "while" in present and any(
        x in present for x in ("dynamic-slice", "dynamic-update-slice")
    )


def _has_counted_loops_of_large_arrays(module: Module, present: Collection[str]) -> bool:
    loops = (x for x in module.host_instructions() if "trips" in x.attrs)
    return "while" in present and any(x.shape.nbytes >= 1 << 16 for x in loops)


def _has_donors(module: Module, present: Collection[str]) -> bool:
    return bool(module.donors)


def _has_free_layouts(module: Module, present: Collection[str]) -> bool:
    return bool(module.free_parameter_layouts or module.free_result_layouts)


def _has_scalar_maths(module: Module, present: Collection[str]) -> bool:
    """In a loop, and more than one function of it."""
    bodies = (x.called[1] for x in module.host_instructions() if x.opcode == "while")
    return "while" in present and any(
        sum(OPS[x.opcode].is_transcendental and not x.dims for x in each.instructions) > 1
        for each in bodies
    )


class Pass:
    """A module in `passes`, whose function of the same name says whether it changed a program.

    Unless it `may_apply`, it has nothing to do, and is neither run nor imported.
    """

    def __init__(self, path: str, may_apply: Condition | None = None, **arguments: Any) -> None:
        self._path, self.may_apply, self._arguments = path, may_apply, arguments
        self.name = path.rpartition(".")[2]

    def __call__(self, module: Module) -> bool:
        run = getattr(lazy.module(f"codegen.passes.{self._path}"), self.name)
        return bool(run(module, **self._arguments))


class CommonPass(Pass):
    """One that the body of a `grid` goes through too."""

    def if_it_may_apply(self, module: Module) -> bool:
        may_apply = not self.may_apply or self.may_apply(module, _opcodes(module))
        return may_apply and self(module)


_LOOPS = _has("while")
_UPDATES = _has("dynamic-update-slice", "scatter")
_CALLERS = _has(*CONTROL_FLOW, "fusion")
_REDUCERS = _has(
    *"all-reduce reduce reduce-scatter reduce-window scatter select-and-scatter sort".split()
)


def passes(kernels: KernelTable, timer: Timer, dump: Dump, options: Options) -> list[Pass]:
    target, policy, may_share = kernels.target, options.fusion, kernels.may_share
    on_gpu, joins = _given(isinstance(target, TileTarget)), target.joins_programs
    snapshots = dump.folder if options.dump_snapshots else None

    def on_many_threads(*opcodes: str) -> Condition:
        return _has_all(*opcodes) if target.threads >= FEWEST_FOR_MORE_KERNELS else _given(False)

    return [
        Pass("normalise.pad_dynamic_sizes", _has_dynamic_sizes),
        Pass("instrument.add_snapshots", _given(snapshots), folder=snapshots),
        CommonPass("normalise.inline_calls", _CALLERS),
        CommonPass("expand.expand_reducers", _REDUCERS, target=target),
        CommonPass("normalise.order_reductions", _has("reduce")),
        Pass("parallel.partition", _is_partitioned, target=target),
        CommonPass("normalise.flatten_tuples"),
        CommonPass("normalise.remove_empty_arrays"),
        CommonPass("simplify.simplify"),
        Pass("loops.unstack_invariants", _has_stacking_loops),
        Pass("loops.accumulate_in_place", _has_all("while", "add")),
        Pass("loops.distribute_products", _has_all("while", "dot"), target=target),
        Pass("simplify.find_scans", on_gpu, target=target),
        Pass("simplify.merge_concatenates", _has("concatenate")),
        Pass("simplify.narrow_results", on_gpu, target=target),
        Pass("simplify.rewrite_stencils", _UPDATES, target=target),
        Pass(
            "parallel.mark_sorted_scatters",
            on_many_threads("scatter", "reduce-window"),
            target=target,
        ),
        Pass("parallel.split_batched_loops", _has_loops_and_products, target=target),
        CommonPass("expand.expand_ops", target=target),
        Pass("loops.pack_invariants", _LOOPS, target=target),
        CommonPass("loops.simplify_loops", _LOOPS, target=target),
        Pass("simplify.mask_updates", _UPDATES),
        Pass("fuse.fuse_attention", _has_all("dot", "reduce"), target=target),
        Pass("expand.split_reductions", _has("reduce", "dot", "convolution"), target=target),
        CommonPass("simplify.simplify"),
        Pass("loops.batch_scalars", _has_scalar_maths, target=target),
        Pass(
            "memory.remove_idle_fills", _has_stacking_loops, target=target, is_checked=options.check
        ),
        Pass("simplify.remove_idle_copies", _has("copy-to-memory")),
        Pass("memory.alias_donors", _has_donors),
        Pass("fuse.outline_grids", _has("grid"), clears_outputs=options.check),
        CommonPass("fuse.fuse", target=target, policy=policy),
        Pass("parallel.share_scatters", on_many_threads("scatter"), target=target),
        Pass("fuse.fuse_column_sums", on_gpu, target=target, policy=policy),
        CommonPass("fuse.remove_barriers", _has("opt-barrier")),
        CommonPass("memory.alias_branches", _has("conditional")),
        Pass("memory.choose_layouts", _has_free_layouts, target=target),
        CommonPass("memory.assign_layouts", target=target),
        Pass("parallel.share_factors", on_many_threads("dot"), target=target),
        Pass("loops.hoist_copies", _LOOPS),
        Pass(
            "instrument.add_checks",
            _given(options.check),
            is_wanted=options.check,
            folder=dump.folder,
        ),
        Pass("fuse.optimize_grids", _has("grid"), target=target, passes_for=common_passes),
        CommonPass("memory.schedule"),
        Pass("fuse.tile_time", _has_counted_loops_of_large_arrays, target=target, policy=policy),
        Pass(
            "parallel.overlap_transfers",
            _has(*TRANSFERS),
            seconds=timer,
            extra_bytes=options.overlap_bytes,
        ),
        CommonPass("memory.insert_copies", may_share=may_share),
        Pass("fuse.fuse_loops", _LOOPS, kernels=kernels, policy=policy),
        Pass("memory.alternate_buffers", _LOOPS, may_share=may_share, always=joins),
        Pass("parallel.share_loops", _LOOPS, target=target),
        Pass("fuse.join_launches", _given(joins), kernels=kernels, policy=policy),
    ]


def common_passes(target: Target) -> tuple[list[Run], list[Run]]:
    """Those before fusion, and those from it on."""
    listed = passes(KernelTable(target), Timer(target), Dump(Options()), Options())
    common = [each for each in listed if isinstance(each, CommonPass)]
    fusion = [each.name for each in common].index("fuse")
    runs: list[Run] = [each.if_it_may_apply for each in common]
    return runs[:fusion], runs[fusion:]


def optimize(
    module: Module,
    kernels: KernelTable,
    timer: Timer,
    dump: Dump,
    options: Options,
    without: Collection[str] = (),
) -> None:
    """Runs the passes, apart from those that `without` names."""
    dump.module("input", module)
    effects, present = integrity.effects_of(module), set[str]()
    for run in (x for x in passes(kernels, timer, dump, options) if x.name not in without):
        if run.may_apply and not present:
            present = _opcodes(module)
        may_apply = not run.may_apply or run.may_apply(module, present)
        if not may_apply and not options.verify:
            continue
        interrupts.check()
        progress.step(name := run.name)
        try:
            is_changed = run(module)
        except KeyError:  # Most likely an earlier pass has lost what this one looked for.
            integrity.check_complete(module)
            raise
        if effects:
            integrity.check_effects(module, effects, name)
        if is_changed and options.verify:
            try:
                verify(module)
            except InvalidArgument as error:
                raise Internal(f"The pass {name} broke {module.name}: {error}") from error
        if is_changed and not may_apply:
            raise bug(f"the pass {name} changed a program for which it would be skipped")
        if is_changed:
            present = set()
            dump.module(name, module)
    integrity.check_complete(module)
