"""`kiln_as_cpu` and `kiln_as_cuda`: JAX starts kiln when it means to start its own backend."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import hardware_utils, xla_bridge

from jax_kiln.platforms import STAND_INS, selected


def open_gate(platforms: Sequence[str]) -> None:
    modes = {name: mode for mode, name in STAND_INS.items() if name in platforms}
    if not modes:
        return
    start = xla_bridge._init_backend

    # A factory would not do: NVIDIA's plugin, if it is installed, may register later.
    def start_kiln_instead(platform: str) -> Any:
        return start(modes.get(platform, platform))

    xla_bridge._init_backend = start_kiln_instead
    names = [STAND_INS.get(name, name) for name in selected()]
    if "cuda" in modes:
        names = ["cuda" if name == "gpu" else name for name in names]
        # JAX would pass over `cuda` in silence, where kiln says what is missing.
        hardware_utils.has_visible_nvidia_gpu = lambda: True
    jax.config.update("jax_platforms", ",".join(dict.fromkeys(names or [*modes][::-1])))
