"""A pytest plugin for JAX's tests.

It changes no test, and notes which backends each compiled for.
"""

import os
from collections.abc import Iterator
from typing import Any

import pytest

_platforms: set[str] = set()


def pytest_configure(config: Any) -> None:
    import jax
    import jax._src.test_util  # Defines the flag.
    from jax._src import compiler

    if device := os.environ.get("CONFORMANCE_DEVICE_UNDER_TEST"):
        jax.config.update("jax_test_dut", device)
    # JAX's wheel leaves out a module that some tests import.
    jax._src.__path__.append(str(config.rootpath / "jax" / "_src"))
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
