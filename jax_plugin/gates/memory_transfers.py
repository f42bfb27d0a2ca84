"""`device_put` to another memory inside `jit`, and the offloading that is built on it."""

from collections.abc import Sequence

from jax._src import dispatch
from jax._src.interpreters import mlir

from jax_kiln.platforms import OWN


def open_gate(platforms: Sequence[str]) -> None:
    rules = mlir._platform_specific_lowerings
    for platform in OWN:
        rules[platform][dispatch.device_put_p] = rules["tpu"][dispatch.device_put_p]
