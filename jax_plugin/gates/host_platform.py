"""Callbacks, FFI targets and DLPack when `JAX_PLATFORMS` names only kiln.

JAX puts a callback's arguments on its `cpu` platform, whichever platform runs the program, and
keeps FFI targets there. So that platform is started too, behind kiln.
"""

from collections.abc import Sequence

import jax

from jax_kiln.platforms import selected


def open_gate(platforms: Sequence[str]) -> None:
    names = selected()
    if "cpu" not in names and set(names) & set(platforms):
        jax.config.update("jax_platforms", ",".join([*names, "cpu"]))
