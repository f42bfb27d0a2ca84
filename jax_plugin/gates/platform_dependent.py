"""`lax.platform_dependent`: without a branch of its own, kiln takes the one for `cpu`."""

import functools
from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lax.control_flow import conditionals

from jax_kiln.platforms import OWN

Branches = Sequence[Sequence[str] | None]


def _with_platform(platform: str, branches: Branches) -> Branches:
    """On a GPU a default branch suits better, so there `cpu` is only the last resort."""
    has_own = any(platform in (names or ()) for names in branches)
    if has_own or (platform != "kiln" and None in branches):
        return branches
    return tuple((*names, platform) if names and "cpu" in names else names for names in branches)


def _lower(
    platform: str, primitive: Any, parameter: str, ctx: Any, *args: Any, **params: Any
) -> Any:
    if params.get(parameter):
        params[parameter] = _with_platform(platform, params[parameter])
    return mlir._lowerings[primitive].rule(ctx, *args, **params)


def open_gate(platforms: Sequence[str]) -> None:
    parameters = {
        conditionals.platform_index_p: "platforms",
        conditionals.cond_p: "branches_platforms",
    }
    for platform in OWN:
        for primitive, parameter in parameters.items():
            rule = functools.partial(_lower, platform, primitive, parameter)
            mlir.register_lowering(primitive, rule, platform=platform)
