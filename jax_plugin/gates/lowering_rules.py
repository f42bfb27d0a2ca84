"""Linear algebra, and whatever else JAX or a library can lower only for `cpu`."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir

from jax_kiln.platforms import OWN

# Their rules for `cpu` work around XLA's limits, or call out.
_BETTER_IN_GENERAL = frozenset(
    "conv_general_dilated dot_general erfc random_gamma_grad threefry2x32".split()
)
# Their rules for `cuda` call NVIDIA's libraries through XLA's plugin, or suit only XLA:GPU.
_NOT_FOR_CUDA = _BETTER_IN_GENERAL | frozenset(
    """asin bcoo_dot_general bcsr_dot_general cholesky cholesky_update coo_fromdense coo_matmat
    coo_matvec coo_todense csr_fromdense csr_matmat csr_matvec csr_spmm csr_spmv csr_todense cumsum
    eig eigh empty fft fmuladd geqp3 geqrf hessenberg householder_product logistic lu
    ormqr random_gamma scatter-add scatter-sub schur
    select_and_gather_add select_and_scatter_add spsolve svd symmetric_product triangular_solve
    tridiagonal tridiagonal_solve""".split()
)

BY_NAME: dict[str, Any] = {}
"""kiln's own rules for primitives whose modules may not have been imported yet."""


def _unless_exporting(ours: Any, theirs: Any) -> Any:
    """An export is for whoever loads it, so it gets the platform's usual rule."""

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        entry = theirs if ctx.module_context.lowering_parameters.for_export else ours
        return entry.rule(ctx, *args, **params)

    return dataclasses.replace(ours, rule=lower)


class _Rules(collections.UserDict[Any, Any]):
    """A platform's rules, chosen at each look-up, since libraries add theirs when imported."""

    def __init__(self, platform: str, for_cpu: dict[Any, Any]) -> None:
        self.data = mlir._platform_specific_lowerings[platform]
        self._platform, self._for_cpu = platform, for_cpu

    def _choose(self, primitive: Any) -> Any:
        registered, general = self.data.get(primitive), mlir._lowerings.get(primitive)
        if general and primitive.name in BY_NAME:
            ours = dataclasses.replace(general, rule=BY_NAME[primitive.name])
            return ours if self._platform in OWN else _unless_exporting(ours, general)
        borrowed = None if primitive.name in _BETTER_IN_GENERAL else self._for_cpu.get(primitive)
        if self._platform in OWN:
            return registered or borrowed
        unwanted = _BETTER_IN_GENERAL if self._platform == "cpu" else _NOT_FOR_CUDA
        if primitive.name not in unwanted or not (borrowed or general):
            return registered
        return _unless_exporting(borrowed or general, registered or general or borrowed)

    def __getitem__(self, primitive: Any) -> Any:
        if entry := self._choose(primitive):
            return entry
        raise KeyError(primitive)

    def __contains__(self, primitive: Any) -> bool:
        return self._choose(primitive) is not None


def open_gate(platforms: Sequence[str]) -> None:
    rules = mlir._platform_specific_lowerings
    for_cpu = rules["cpu"]
    for platform in platforms:
        rules[platform] = _Rules(platform, for_cpu)
