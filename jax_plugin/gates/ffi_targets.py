"""`jax.ffi` targets that are registered for kiln or for `cpu`, LAPACK among them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib import xla_client

from jax_kiln.platforms import OWN
from jax_kiln.runtime.calls import ffi_registry
from jax_kiln.runtime.calls.ffi_registry import Handlers

_TYPED_FFI = 1

_CPU = ("cpu", "Host")
_ours: dict[str, Handlers] = {}
_for_cpu: dict[str, Handlers] = {}


def _register(name: str, handler: Any, platform: str, api_version: int, traits: Any) -> None:
    if api_version == _TYPED_FFI:
        _ours[name] = handler if isinstance(handler, Mapping) else {"execute": handler}


def find(name: str) -> Handlers | None:
    if name.startswith("lapack_"):  # Lowering does this, but a stored program is never lowered.
        from jaxlib.cpu import _lapack

        _lapack.initialize()
    found = (
        _ours.get(name)
        or _for_cpu.get(name)
        or xla_client._xla.custom_call_targets("cpu").get(name)
    )
    return found if isinstance(found, Mapping) else None


def _register_type(name: str, capsules: Any, needs_number: bool = True) -> None:
    given = capsules if isinstance(capsules, Mapping) else {"type_id": capsules}
    ffi_registry.register_type(given["type_id"], given.get("type_info"), needs_number)


def _note_for_cpu(name: str, handler: Any, api_version: int = 0, *_: Any) -> None:
    if isinstance(handler, Mapping) and api_version == _TYPED_FFI:
        _for_cpu[name] = handler


def _watch_registrations_for_cpu() -> None:
    """XLA's registry tells neither a handler's other stages, nor how to destroy its state."""
    register_target = xla_client.register_custom_call_target
    register_type = xla_client.register_custom_type

    @functools.wraps(register_target)
    def watched_target(
        name: str, fn: Any, platform: str = "cpu", api_version: int = 0, *more: Any, **named: Any
    ) -> None:
        register_target(name, fn, platform, api_version, *more, **named)
        if platform in _CPU:
            _note_for_cpu(name, fn, api_version)

    @functools.wraps(register_type)
    def watched_type(type_name: str, type_id: Any, platform: str = "cpu") -> None:
        register_type(type_name, type_id, platform)
        if platform in _CPU:
            _register_type(type_name, type_id, needs_number=False)

    # These wait for XLA's client, which starts after kiln has registered.
    for waiting in xla_client._custom_callback.get("Host", ()):
        _note_for_cpu(*waiting)
    for name, capsules in xla_client._custom_type_id.get("Host", ()):
        _register_type(name, capsules, needs_number=False)
    xla_client.register_custom_call_target = watched_target
    xla_client.register_custom_type = watched_type


def open_gate(platforms: Sequence[str]) -> None:
    for platform in OWN:
        xla_client.register_custom_call_handler(platform, _register)
        xla_client.register_custom_type_handler(platform, _register_type)
    _watch_registrations_for_cpu()
    if "cpu" in platforms:  # XLA's client would have opened the registry, which needs no client.
        xla_client.register_custom_call_handler("cpu", xla_client._xla.register_custom_call_target)
        xla_client.register_custom_type_handler("cpu", xla_client._xla.register_custom_type)
    ffi_registry.finders.append(find)
