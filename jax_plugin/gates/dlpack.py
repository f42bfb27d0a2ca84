"""DLPack, without copies."""

import contextlib
import contextvars
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.dlpack
import numpy as np
from jax._src import array, dlpack

from jax_kiln._native import ffi, lib
from jax_kiln.platforms import is_kiln
from jax_kiln.runtime.native_calls import raise_if_error

_OURS = {"cpu": "kiln", "cuda": "kiln_cuda"}
_CAPSULE_NAME = b"dltensor"
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "bfloat16": 4, "c": 5, "b": 6} | {
    f"float8_{name}": code
    for code, name in enumerate(
        "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split(), 7
    )
}
"""DLPack's, by NumPy's name for a type or else by its kind."""

_stays_on_xla = contextvars.ContextVar("stays_on_xla", default=False)


class _PlatformOfDevice(dict[Any, str]):
    """Memory lands on kiln when the default backend is kiln's for that kind of memory."""

    def __getitem__(self, device_type: Any) -> str:
        platform = super().__getitem__(device_type)
        is_ours = jax.default_backend() == _OURS.get(platform) and not _stays_on_xla.get()
        return _OURS[platform] if is_ours else platform


def _export_from_gpu(x: Any, stream: int | None) -> Any:
    """A capsule of DLPack's unversioned kind, which every consumer takes."""
    code = _TYPE_CODES.get(x.dtype.name, _TYPE_CODES.get(x.dtype.kind))
    if code is None:
        raise BufferError(f"kiln cannot export an array of {x.dtype} with DLPack.")
    tensor = ffi.new("void **")
    lib.pjrt_dlpack_ask()
    try:
        x.unsafe_buffer_pointer()
    finally:
        error = lib.pjrt_dlpack_take(code, stream or 0, tensor)
    raise_if_error(error)
    destructor = ffi.addressof(lib, "pjrt_dlpack_destroy_capsule")
    address, destroy = (int(ffi.cast("uintptr_t", each)) for each in (tensor[0], destructor))
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )
    return signature(("PyCapsule_New", ctypes.pythonapi))(address, _CAPSULE_NAME, destroy)


class _Jaxlib:
    """jaxlib as JAX's DLPack module sees it."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def buffer_to_dlpack_managed_tensor(
        self, x: Any, stream: int | None = None, **more: Any
    ) -> Any:
        if x.platform() == "kiln_cuda":
            return _export_from_gpu(x, stream)
        return self._real.buffer_to_dlpack_managed_tensor(x, stream=stream, **more)

    def dlpack_managed_tensor_to_buffer(
        self, tensor: Any, device: Any, stream: Any, copy: bool | None, *rest: Any
    ) -> Any:
        """jaxlib's way to copy is not in the C API, so kiln copies when it is asked for a view."""
        take = functools.partial(self._real.dlpack_managed_tensor_to_buffer, tensor, device, stream)
        if copy is False or not (is_kiln(device.client) and device.device_kind == "cpu"):
            return take(copy, *rest)
        if not copy:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The data is misaligned.
                return take(False, *rest)
        lib.pjrt_copy_views(True)
        try:
            return take(False, *rest)
        finally:
            lib.pjrt_copy_views(False)


def _is_on_xla(place: Any) -> bool:
    place = place.sharding if isinstance(place, jax.Array) else place
    devices = place.device_set if isinstance(place, jax.sharding.Sharding) else [place]
    return any(getattr(device, "platform", None) in ("cpu", "gpu") for device in devices)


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
        if len(self._arrays) == 1 and self.platform() == "kiln_cuda":
            kinds, (device,) = dlpack.DLDeviceType, self.devices()
            is_on_gpu = self.sharding.memory_kind == "device"
            return kinds.kDLCUDA if is_on_gpu else kinds.kDLCUDAHost, device.local_hardware_id
        return describe(self)

    @functools.wraps(original)
    def from_dlpack(external_array: Any, device: Any = None, *args: Any, **options: Any) -> Any:
        token = _stays_on_xla.set(_is_on_xla(external_array if device is None else device))
        try:
            return original(external_array, device, *args, **options)
        finally:
            _stays_on_xla.reset(token)

    dlpack._DL_DEVICE_TO_PLATFORM = _PlatformOfDevice(dlpack._DL_DEVICE_TO_PLATFORM)
    dlpack._jax = _Jaxlib(dlpack._jax)
    dlpack._to_dlpack, array.ArrayImpl.__dlpack_device__ = to_dlpack, dlpack_device
    dlpack.from_dlpack = jax.dlpack.from_dlpack = from_dlpack
