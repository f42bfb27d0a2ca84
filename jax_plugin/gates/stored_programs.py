"""Loading a stored program without having jaxlib serialise it first."""

import functools
from collections.abc import Sequence
from typing import Any

from jax._src import compiler

from jax_kiln.platforms import is_kiln
from jax_kiln.support.garbage import without_garbage_collection


def open_gate(platforms: Sequence[str]) -> None:
    original = compiler.backend_compile_and_load

    @functools.wraps(original)
    def backend_compile_and_load(
        backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
    ) -> Any:
        arguments = backend, module, executable_devices, options
        compile_it = functools.partial(original, *arguments, host_callbacks)
        if (
            host_callbacks
            or not is_kiln(backend)
            or backend.device_count() > backend.local_device_count()
        ):
            return compile_it()
        with without_garbage_collection():
            from jax_kiln import shortcuts

        return shortcuts.load_or_compile(*arguments, compile_it)

    compiler.backend_compile_and_load = backend_compile_and_load
