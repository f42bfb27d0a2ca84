"""Lowering rules that are written with `jax.numpy`."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src.interpreters import mlir


def traced_rule(function: Callable[..., Any], multiple_results: bool = False) -> Callable[..., Any]:
    """As `mlir.lower_fun`. Users' bans on promotion are for their own code, not for kiln's."""

    def lenient(*args: Any, **params: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **params)

    rule: Callable[..., Any] = mlir.lower_fun(lenient, multiple_results=multiple_results)
    return rule
