"""DLPack, without copies, for arrays in host memory."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import array, dlpack


class _PlatformOfDevice(dict[Any, str]):
    """Host memory lands on kiln when kiln is the default backend."""

    def __getitem__(self, device_type: Any) -> str:
        platform = super().__getitem__(device_type)
        return "kiln" if platform == "cpu" and jax.default_backend() == "kiln" else platform


def open_gate(platforms: Sequence[str]) -> None:
    export, describe = dlpack._to_dlpack, array.ArrayImpl.__dlpack_device__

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

    dlpack._DL_DEVICE_TO_PLATFORM = _PlatformOfDevice(dlpack._DL_DEVICE_TO_PLATFORM)
    dlpack._to_dlpack, array.ArrayImpl.__dlpack_device__ = to_dlpack, dlpack_device
