"""`jax.ffi` targets that are registered for kiln, for CUDA or for `cpu`, LAPACK among them."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib import xla_client

from jax_kiln.platforms import OWN
from jax_kiln.runtime.calls import ffi_registry
from jax_kiln.runtime.calls.ffi_registry import Target

_TYPED_FFI = 1
_XLAS_NAMES = {"cpu": "Host", "Host": "Host", "gpu": "CUDA", "cuda": "CUDA", "CUDA": "CUDA"}
# Whose handlers a device takes, best first. Only CUDA's get a GPU's memory.
_FOR_A_CPU = ("kiln", "kiln_cuda", "Host")
_FOR_A_GPU = ("kiln_cuda", "CUDA", "kiln", "Host")
_TAKEN_BY_NVIDIAS_PLUGIN = (
    "JAX's own CUDA plugin has taken those that were registered before JAX started, so call "
    "jax.devices() before importing the library, or uninstall that plugin."
)

_targets: dict[str, dict[str, Target]] = collections.defaultdict(dict)
_cuda_types: list[Any] = []
"""They get numbers only if a handler for CUDA is used, since they may be meant for XLA:GPU."""


def _register(name: str, handler: Any, platform: str, api_version: int = 0, *_: Any) -> None:
    stages = handler if isinstance(handler, Mapping) else {"execute": handler}
    _targets[platform][name] = Target(stages, platform == "CUDA", api_version == _TYPED_FFI)


def find(name: str, is_for_gpu: bool) -> Target | None:
    if name.startswith("lapack_"):  # Lowering does this, but a stored program is never lowered.
        from jaxlib.cpu import _lapack

        _lapack.initialize()
    platforms = _FOR_A_GPU if is_for_gpu else _FOR_A_CPU
    found = [_targets[each][name] for each in platforms if name in _targets[each]]
    if isinstance(stages := xla_client._xla.custom_call_targets("cpu").get(name), Mapping):
        found.append(Target(stages))
    best = max(found, key=lambda target: target.is_typed, default=None)
    while best and best.is_on_gpu and _cuda_types:
        _register_type("", _cuda_types.pop())
    return best


def _register_type(name: str, capsules: Any, needs_number: bool = True) -> None:
    given = capsules if isinstance(capsules, Mapping) else {"type_id": capsules}
    ffi_registry.register_type(given["type_id"], given.get("type_info"), needs_number)


def _note_type(name: str, capsules: Any, platform: str) -> None:
    if _XLAS_NAMES[platform] == "CUDA":
        _cuda_types.append(capsules)
    else:
        _register_type(name, capsules, needs_number=False)


def _watch_registrations_for_xla() -> None:
    """XLA's registry tells neither a handler's other stages, nor how to destroy its state."""
    register_target = xla_client.register_custom_call_target
    register_type = xla_client.register_custom_type

    @functools.wraps(register_target)
    def watched_target(
        name: str, fn: Any, platform: str = "cpu", api_version: int = 0, *more: Any, **named: Any
    ) -> None:
        register_target(name, fn, platform, api_version, *more, **named)
        if platform in _XLAS_NAMES:
            _register(name, fn, _XLAS_NAMES[platform], api_version)

    @functools.wraps(register_type)
    def watched_type(type_name: str, type_id: Any, platform: str = "cpu") -> None:
        register_type(type_name, type_id, platform)
        if platform in _XLAS_NAMES:
            _note_type(type_name, type_id, platform)

    if "CUDA" in xla_client._custom_callback_handler:  # JAX starts its plugins in any order.
        ffi_registry.caveats_for_gpus.append(_TAKEN_BY_NVIDIAS_PLUGIN)
    # These wait for XLA's clients, which start after kiln has registered.
    for platform, xlas_name in _XLAS_NAMES.items():
        for name, handler, api_version, _ in xla_client._custom_callback.get(platform, ()):
            _register(name, handler, xlas_name, api_version)
        for name, capsules in xla_client._custom_type_id.get(platform, ()):
            _note_type(name, capsules, platform)
    xla_client.register_custom_call_target = watched_target
    xla_client.register_custom_type = watched_type


def open_gate(platforms: Sequence[str]) -> None:
    for platform in OWN:
        xla_client.register_custom_call_handler(platform, _register)
        xla_client.register_custom_type_handler(platform, _register_type)
    _watch_registrations_for_xla()
    if "cpu" in platforms:  # XLA's client would have opened the registry, which needs no client.
        xla_client.register_custom_call_handler("cpu", xla_client._xla.register_custom_call_target)
        xla_client.register_custom_type_handler("cpu", xla_client._xla.register_custom_type)
    ffi_registry.finders.append(find)
