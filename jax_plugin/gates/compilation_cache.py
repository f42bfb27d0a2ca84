"""JAX's persistent compilation cache."""

from collections.abc import Sequence
from typing import Any

from jax._src import compilation_cache


class _NamedCpu:
    """The backend in all but its name, since each JAX version asks other things of it."""

    platform = "cpu"

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def open_gate(platforms: Sequence[str]) -> None:
    original = compilation_cache.is_cache_used

    def is_cache_used(backend: Any) -> bool:
        is_ours = backend.platform in platforms
        return bool(original(_NamedCpu(backend) if is_ours else backend))

    compilation_cache.is_cache_used = is_cache_used
