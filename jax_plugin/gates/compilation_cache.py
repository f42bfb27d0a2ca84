"""JAX's persistent compilation cache."""

import types
from collections.abc import Sequence
from typing import Any

from jax._src import compilation_cache


def open_gate(platforms: Sequence[str]) -> None:
    original = compilation_cache.is_cache_used

    def is_cache_used(backend: Any) -> bool:
        is_ours = backend.platform in platforms
        return bool(original(types.SimpleNamespace(platform="cpu") if is_ours else backend))

    compilation_cache.is_cache_used = is_cache_used
