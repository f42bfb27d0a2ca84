"""`buffer_callback`, on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import buffer_callback
from jax.interpreters import mlir

from jax_kiln.gates.host_callbacks import as_for_cpu
from jax_kiln.platforms import is_gpu


class _Buffer(np.ndarray[Any, Any]):
    """With the one attribute of jaxlib's buffers that arrays lack."""

    @property
    def writeable(self) -> bool:
        return self.flags.writeable


class _ExecutionContext(NamedTuple):
    device_ordinal: int
    stage: Any = buffer_callback.ExecutionStage.EXECUTE

    @property
    def stream(self) -> int:
        raise jax.errors.JaxRuntimeError("XLA FFI GPU context is not available on a CPU.")


def _lower(ctx: Any, *args: Any, callback: Callable[..., Any], **params: Any) -> Any:
    def with_jaxs_types(device_ordinal: int, *arrays: Any, **named: Any) -> Any:
        arrays, named = jax.tree.map(lambda x: x.view(_Buffer), (arrays, named))
        return callback(_ExecutionContext(device_ordinal), *arrays, **named)

    lower = buffer_callback._buffer_callback_lowering
    return lower(as_for_cpu(ctx), *args, callback=with_jaxs_types, **params)


def open_gate(platforms: Sequence[str]) -> None:
    for platform in platforms:
        if not is_gpu(platform):
            mlir.register_lowering(buffer_callback.buffer_callback_p, _lower, platform=platform)
