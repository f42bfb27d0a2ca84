"""A pytest plugin for JAX's tests.

It changes no test, and notes which backends each compiled for. It can make kiln compile the Pallas
kernels that a test asks to have interpreted.
"""

import os
from collections.abc import Iterator
from typing import Any

import pytest

_platforms: set[str] = set()


def _compile_pallas() -> None:
    from jax_kiln.gates import pallas_calls

    lower = pallas_calls.lower

    def compiled(*args: Any, interpret: Any, **params: Any) -> Any:
        return lower(*args, interpret=interpret is not True and interpret, **params)

    pallas_calls.lower = compiled


def pytest_configure(config: Any) -> None:
    import jax
    import jax._src.pallas
    from jax._src import compiler

    if os.environ.get("CONFORMANCE_COMPILES_PALLAS"):
        _compile_pallas()
    # JAX's wheel leaves out modules that some tests import.
    for package in (jax._src, jax._src.pallas):
        package.__path__.append(str(config.rootpath.joinpath(*package.__name__.split("."))))
    original = compiler.compile_or_get_cached

    def compile_or_get_cached(backend: Any, *args: Any, **kwargs: Any) -> Any:
        _platforms.add(backend.platform)
        return original(backend, *args, **kwargs)

    compiler.compile_or_get_cached = compile_or_get_cached


@pytest.fixture(autouse=True)
def _note_platforms(request: Any) -> Iterator[None]:
    _platforms.clear()
    yield
    request.node.user_properties.append(("compiled_for", ",".join(sorted(_platforms))))
