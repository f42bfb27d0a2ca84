"""Compiling in the background, which is only for a program that is about to be called.

`Lowered.compile` returns a finished executable, and JAX's cache may want to store one at once.
"""

from collections.abc import Sequence

import jax
from jax._src import compiler

from jax_kiln.support import explicit_compiles


def open_gate(platforms: Sequence[str]) -> None:
    for owner, name in ((jax.stages.Lowered, "compile"), (compiler, "_compile_and_write_cache")):
        setattr(owner, name, explicit_compiles.marking()(getattr(owner, name)))
    explicit_compiles.are_marked = True
