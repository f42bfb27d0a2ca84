"""Calling a function that `jax.export` exported for `cpu`, or for kiln by its other name."""

import dataclasses
import functools
import gc
from collections.abc import Sequence
from typing import Any

from jax._src.export import _export
from jax._src.interpreters import mlir

_LARGE_BYTES = 32 << 20
# The platforms whose exports each can run, best first.
_RUNS = {
    "kiln": ("kiln", "cpu"),
    "cpu": ("cpu", "kiln"),
    "kiln_cuda": ("kiln_cuda", "cpu"),
    "cuda": ("cuda", "kiln_cuda"),
}


def _lower(platform: str, ctx: Any, *args: Any, exported: Any) -> Any:
    if len(exported.mlir_module_serialized) >= _LARGE_BYTES:
        gc.collect()  # Exporting leaves a copy of the module in a cycle, and more are to come.
    stand_in = next((each for each in _RUNS[platform] if each in exported.platforms), platform)
    if stand_in != platform:
        renamed = tuple(platform if each == stand_in else each for each in exported.platforms)
        exported = dataclasses.replace(exported, platforms=renamed)
    return mlir._lowerings[_export.call_exported_p].rule(ctx, *args, exported=exported)


def open_gate(platforms: Sequence[str]) -> None:
    for platform in platforms:
        rule = functools.partial(_lower, platform)
        mlir.register_lowering(_export.call_exported_p, rule, platform=platform, cacheable=False)
