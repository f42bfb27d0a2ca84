"""Calling a function that `jax.export` exported for `cpu`, or for kiln by its other name."""

import dataclasses
import functools
import gc
from collections.abc import Sequence
from typing import Any

from jax._src.export import _export
from jax._src.interpreters import mlir

from jax_kiln.platforms import OWN

_LARGE_BYTES = 32 << 20
# The platforms whose exports each can run, best first.
_RUNS = {
    "kiln": ("kiln", "cpu"),
    "cpu": ("cpu", "kiln"),
    "kiln_cuda": ("kiln_cuda", "cpu"),
    "cuda": ("cuda", "kiln_cuda"),
}


def _lower(original: Any, ours: Sequence[str], ctx: Any, *args: Any, exported: Any) -> Any:
    if len(exported.mlir_module_serialized) >= _LARGE_BYTES:
        gc.collect()  # Exporting leaves a copy of the module in a cycle, and more are to come.
    wanted, names = ctx.platforms or ctx.module_context.platforms, exported.platforms
    for platform in set(wanted) & set(ours):
        spare = (each for each in _RUNS[platform] if each == platform or each not in wanted)
        stand_in = next((each for each in spare if each in names), platform)
        names = tuple(platform if each == stand_in else each for each in names)
    if names != exported.platforms:
        exported = dataclasses.replace(exported, platforms=names)
    return original(ctx, *args, exported=exported)


def open_gate(platforms: Sequence[str]) -> None:
    rule = functools.partial(_lower, mlir._lowerings[_export.call_exported_p].rule, platforms)
    for platform in platforms:
        # With a rule for `cpu` alone, an export for several platforms would hold the callee twice.
        scope = platform if platform in OWN else None
        mlir.register_lowering(_export.call_exported_p, rule, platform=scope, cacheable=False)
