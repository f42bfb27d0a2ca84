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
        is_replaced = modes.get(platform) in xla_bridge._backend_factories  # Tests mock the table.
        return xla_bridge._backends.get(platform) or start(
            modes[platform] if is_replaced else platform
        )

    xla_bridge._init_backend = start_kiln_instead
    for name, mode in modes.items():
        xla_bridge._alias_to_platforms[mode] = list(dict.fromkeys([name, "cpu"]))
    if "cuda" in modes:  # JAX would pass over it in silence, where kiln says what is missing.
        hardware_utils.has_visible_nvidia_gpu = lambda: True
    if not selected():
        jax.config.update("jax_platforms", ",".join(reversed(modes.values())))
