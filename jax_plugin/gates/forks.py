"""A clear error in a forked process, where jaxlib would wait for ever for its compiling thread."""

import os
from collections.abc import Sequence
from typing import Any

from jax._src import compiler

from jax_kiln._native import lib
from jax_kiln.platforms import is_kiln
from jax_kiln.runtime.native_calls import raise_if_error


def _refuse_to_compile() -> None:
    original = compiler.compile_or_get_cached

    def compile_or_get_cached(backend: Any, *args: Any, **kwargs: Any) -> Any:
        if is_kiln(backend):
            raise_if_error(lib.kiln_check_not_forked())
        return original(backend, *args, **kwargs)

    compiler.compile_or_get_cached = compile_or_get_cached


def open_gate(platforms: Sequence[str]) -> None:
    os.register_at_fork(after_in_child=_refuse_to_compile)
