"""`jax.ffi` targets that are registered for kiln or for `cpu`, LAPACK among them."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib import xla_client

from jax_kiln.runtime import ffi_registry
from jax_kiln.runtime.ffi_registry import Handlers

_TYPED_FFI = 1

_ours: dict[str, Handlers] = {}


def _register(name: str, handler: Any, platform: str, api_version: int, traits: Any) -> None:
    if api_version == _TYPED_FFI:
        _ours[name] = handler if isinstance(handler, Mapping) else {"execute": handler}


def find(name: str) -> Handlers | None:
    if name.startswith("lapack_"):  # Lowering does this, but a stored program is never lowered.
        from jaxlib.cpu import _lapack

        _lapack.initialize()
    found = _ours.get(name) or xla_client._xla.custom_call_targets("cpu").get(name)
    return found if isinstance(found, Mapping) else None


def open_gate(platforms: Sequence[str]) -> None:
    for platform in platforms:
        xla_client.register_custom_call_handler(platform, _register)
    ffi_registry.finders.append(find)
