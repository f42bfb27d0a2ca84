"""The passes, in order."""

from collections.abc import Callable
from functools import partial

from jax_kiln.codegen.cost.model import Timer
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.kernel.table import KernelTable
from jax_kiln.codegen.passes.alias_donors import alias_donors
from jax_kiln.codegen.passes.assign_layouts import assign_layouts
from jax_kiln.codegen.passes.choose_layouts import choose_layouts
from jax_kiln.codegen.passes.expand_ops import expand_ops
from jax_kiln.codegen.passes.flatten_tuples import flatten_tuples
from jax_kiln.codegen.passes.fuse import fuse
from jax_kiln.codegen.passes.inline_calls import inline_calls
from jax_kiln.codegen.passes.insert_copies import insert_copies
from jax_kiln.codegen.passes.overlap_transfers import overlap_transfers
from jax_kiln.codegen.passes.partition import partition
from jax_kiln.codegen.passes.remove_barriers import remove_barriers
from jax_kiln.codegen.passes.remove_empty_arrays import remove_empty_arrays
from jax_kiln.codegen.passes.remove_idle_copies import remove_idle_copies
from jax_kiln.codegen.passes.schedule import schedule
from jax_kiln.codegen.passes.simplify import simplify
from jax_kiln.codegen.passes.simplify_loops import simplify_loops
from jax_kiln.codegen.passes.split_reductions import split_reductions
from jax_kiln.hlo.ir import Module
from jax_kiln.hlo.verifier import verify
from jax_kiln.support import interrupts
from jax_kiln.support.errors import Internal, InvalidArgument
from jax_kiln.support.options import Options

Pass = Callable[[Module], bool]


def passes(kernels: KernelTable, options: Options) -> list[Pass]:
    target = kernels.target
    return [
        inline_calls,
        partial(partition, target=target),
        flatten_tuples,
        remove_empty_arrays,
        simplify,
        partial(expand_ops, target=target),
        simplify_loops,
        partial(split_reductions, target=target),
        simplify,
        remove_idle_copies,
        alias_donors,
        partial(fuse, target=target),
        remove_barriers,
        partial(choose_layouts, target=target),
        partial(assign_layouts, target=target),
        schedule,
        partial(overlap_transfers, seconds=Timer(target), extra_bytes=options.overlap_bytes),
        partial(insert_copies, may_share=kernels.may_share),
    ]


def optimize(module: Module, kernels: KernelTable, dump: Dump, options: Options) -> None:
    dump.module("input", module)
    for run in passes(kernels, options):
        interrupts.check()
        name = getattr(run, "func", run).__name__
        if run(module) and options.verify:
            try:
                verify(module)
            except InvalidArgument as error:
                raise Internal(f"The pass {name} broke {module.name}: {error}") from error
        dump.module(name, module)
