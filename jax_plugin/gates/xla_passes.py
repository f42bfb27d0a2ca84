"""A warning that passes registered with `jax.extend.xla` do not run, since XLA does not."""

import warnings
from collections.abc import Sequence
from typing import Any

from jax._src.lib import _xla

from jax_kiln.platforms import OWN, selected


def open_gate(platforms: Sequence[str]) -> None:
    if all(name in OWN and name not in selected() for name in platforms):
        return
    register = _xla.register_xla_transform

    def register_and_warn(name: str, *args: Any, **kwargs: Any) -> None:
        warnings.warn(
            f"The pass {name!r} is for XLA's compiler. kiln will not run it.", stacklevel=1
        )
        register(name, *args, **kwargs)

    _xla.register_xla_transform = register_and_warn
