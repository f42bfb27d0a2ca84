"""Tells the other processes when a program that spans GPUs has failed, and hears of theirs.

Aborting NCCL stops only this process's kernels, so the others would wait for ever. The notices go
through JAX's coordinator, which does not depend on NCCL.
"""

import contextlib
import threading

import jax
from jax._src import distributed

from jax_kiln._native import ffi, lib
from jax_kiln.runtime.native_calls import new_error
from jax_kiln.support.errors import Code

_KEY = "kiln/failed_process"
_SECONDS_BETWEEN_LOOKS = 0.5

_is_ending = threading.Event()


def _exchange_notices() -> bool:
    """Returns whether there is nothing more to tell or hear."""
    state, failure = distributed.global_state, lib.kiln_nccl_failure()
    lib.kiln_error_release(failure)
    if (client := state.client) is None:
        return True
    # It raises if the key is set already, or is not set yet.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if failure != ffi.NULL:
            client.key_value_set(_KEY, str(state.process_id))
        else:
            process = client.key_value_try_get(_KEY)
            notice = f"A program that spans processes failed in process {process}."
            lib.kiln_nccl_abort(new_error(Code.UNAVAILABLE, notice))
    return bool(failure != ffi.NULL)


def _keep_watch() -> None:
    while not _is_ending.wait(_SECONDS_BETWEEN_LOOKS):
        if _exchange_notices():
            return
    _exchange_notices()


_watcher = threading.Thread(target=_keep_watch, name="kiln-notices", daemon=True)


def start() -> None:
    if _watcher.ident is None:
        _watcher.start()


def stop() -> None:
    """After one last look, since a failure is often why the process is ending."""
    _is_ending.set()
    if _watcher.is_alive():
        _watcher.join()
