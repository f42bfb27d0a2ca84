"""DLPack, without copies, for arrays in host memory."""

import contextlib
import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.dlpack
import numpy as np
from jax._src import array, dlpack

_stays_on_xla = contextvars.ContextVar("stays_on_xla", default=False)


class _PlatformOfDevice(dict[Any, str]):
    """Host memory lands on kiln when kiln is the default backend."""

    def __getitem__(self, device_type: Any) -> str:
        platform = super().__getitem__(device_type)
        is_ours = platform == "cpu" and jax.default_backend() == "kiln" and not _stays_on_xla.get()
        return "kiln" if is_ours else platform


class _Jaxlib:
    """jaxlib as JAX's DLPack module sees it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def dlpack_managed_tensor_to_buffer(
        self, tensor: Any, device: Any, stream: Any, copy: bool | None, *rest: Any
    ) -> Any:
        """jaxlib copies only for its own platforms, so a copy goes by way of one of them."""
        take = functools.partial(self._real.dlpack_managed_tensor_to_buffer, tensor)
        if device.platform != "kiln" or copy is False:
            return take(device, stream, copy, *rest)
        if not copy:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The data is misaligned.
                return take(device, stream, False, *rest)
        copied = take(jax.local_devices(backend="cpu")[0], stream, True, *rest)
        return jax.device_put(np.asarray(copied), device)


def _is_xla_cpu(place: Any) -> bool:
    place = place.sharding if isinstance(place, jax.Array) else place
    devices = place.device_set if isinstance(place, jax.sharding.Sharding) else [place]
    return any(getattr(device, "platform", None) == "cpu" for device in devices)


def open_gate(platforms: Sequence[str]) -> None:
    export, describe = dlpack._to_dlpack, array.ArrayImpl.__dlpack_device__
    original = dlpack.from_dlpack

    def to_dlpack(x: Any, **options: Any) -> Any:
        if x.platform() != "kiln":
            return export(x, **options)
        # jaxlib exports only from its own platforms, so lend the memory to one of them.
        lent = jax.device_put(np.asarray(x), jax.local_devices(backend="cpu")[0], may_alias=True)
        return export(lent, **options | {"src_device": None, "device": None})

    def dlpack_device(self: Any) -> Any:
        if len(self._arrays) == 1 and self.platform() == "kiln":
            return dlpack.DLDeviceType.kDLCPU, 0
        return describe(self)

    @functools.wraps(original)
    def from_dlpack(external_array: Any, device: Any = None, *args: Any, **options: Any) -> Any:
        token = _stays_on_xla.set(_is_xla_cpu(external_array if device is None else device))
        try:
            return original(external_array, device, *args, **options)
        finally:
            _stays_on_xla.reset(token)

    dlpack._DL_DEVICE_TO_PLATFORM = _PlatformOfDevice(dlpack._DL_DEVICE_TO_PLATFORM)
    dlpack._jax = _Jaxlib(dlpack._jax)
    dlpack._to_dlpack, array.ArrayImpl.__dlpack_device__ = to_dlpack, dlpack_device
    dlpack.from_dlpack = jax.dlpack.from_dlpack = from_dlpack
