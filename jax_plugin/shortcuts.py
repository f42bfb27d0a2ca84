"""Finds a program in the store by the text of JAX's own module, and loads it by its ticket."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import jax

from jax_kiln.runtime import program_store, tickets
from jax_kiln.runtime.blueprints import Blueprint
from jax_kiln.runtime.jobs import Job
from jax_kiln.support.errors import KilnError
from jax_kiln.support.store import key_of, store_for

_MOST_ELEMENTS = 1024  # Of a constant. Printing a longer one would take more time than is saved.


def _job_of_text(module: Any, options: Any) -> Job | None:
    """It is only for its key. The text has no source lines."""
    text = module.operation.get_asm(
        binary=True,
        print_generic_op_form=True,
        assume_verified=True,
        large_elements_limit=_MOST_ELEMENTS,
        large_resource_limit=0,
    )
    with contextlib.suppress(KilnError):  # The compile will report a bad option.
        job = Job.of(Blueprint(text, "mlir", options.SerializeAsString()))
        is_whole = b"dense_resource" not in text  # That is how an elided constant prints, too.
        return job if is_whole and program_store.uses_store(job) else None
    return None


def load_or_compile(
    client: Any, module: Any, devices: Any, options: Any, compile_it: Callable[[], Any]
) -> Any:
    """Returns jaxlib's loaded executable."""
    if not (job := _job_of_text(module, options)):
        return compile_it()
    machine = client.platform, devices[0].device_kind, [each.id for each in devices]
    key, store = (
        key_of("ticket", job.key, machine, job.blueprint.compile_options),
        store_for(job.options),
    )
    if ticket := store.find(key):
        module.operation.write_bytecode(code := io.BytesIO())
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The program may have been evicted.
            return client.deserialize_executable(ticket + code.getvalue(), devices, options)
    executable = compile_it()
    with contextlib.suppress(jax.errors.JaxRuntimeError), tickets.asking():  # jaxlib may refuse.
        issued = client.serialize_executable(executable)
        if issued != ticket and tickets.is_in(issued):
            store.keep(key, issued, "ticket")
    return executable
