"""Callbacks, FFI targets and DLPack when `JAX_PLATFORMS` names only kiln.

JAX puts a callback's arguments on its `cpu` platform, whichever platform runs the program, and
keeps FFI targets there. So that platform is started too, behind kiln.
"""

from collections.abc import Sequence

import jax


def open_gate(platforms: Sequence[str]) -> None:
    selected = (jax.config.jax_platforms or "").split(",")
    if "cpu" not in selected and set(selected) & set(platforms):
        jax.config.update("jax_platforms", ",".join([*selected, "cpu"]))
