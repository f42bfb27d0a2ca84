"""The names by which JAX knows kiln."""

import os
from collections.abc import Callable
from typing import Any

OWN = ("kiln", "kiln_cuda")
STAND_INS = {"kiln_as_cpu": "cpu", "kiln_as_cuda": "cuda"}
"""Modes in which kiln takes the place, and the name, of one of JAX's own backends."""

insisted: list[str] = []
"""Names that count as being in `JAX_PLATFORMS`, whatever the program does to that."""
when_registered: list[Callable[[], None]] = []


def selected() -> list[str]:
    import jax

    return [name for name in (jax.config.jax_platforms or "").split(",") if name]


def replaced() -> list[str]:
    """The backends that kiln stands in for.

    The variable counts even if the program has changed the setting, as many do to ask for `cpu`.
    """
    named = [*selected(), *insisted, *os.environ.get("JAX_PLATFORMS", "").split(",")]
    found = [STAND_INS[mode] for mode in STAND_INS if mode in named]
    # Callbacks need a `cpu`, which is XLA's only if it was asked for.
    return ["cpu", "cuda"] if found == ["cuda"] and "cpu" not in named else found


def is_gpu(platform: str) -> bool:
    return platform.endswith("cuda")


def is_kiln(client: Any) -> bool:
    return "kiln" in client.platform_version
