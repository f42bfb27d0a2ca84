"""Where FFI handlers are looked for. The layer that knows JAX's registries adds to `finders`."""

from collections.abc import Callable, Mapping
from typing import Any

Handlers = Mapping[str, Any]
"""Capsules by stage: "execute", and perhaps "instantiate"."""

finders: list[Callable[[str], Handlers | None]] = []
