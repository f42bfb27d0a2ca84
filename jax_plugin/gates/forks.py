"""Compiling and running in a forked process, where jaxlib would wait for threads that are gone."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import compiler, xla_bridge
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from jax_kiln._native import lib
from jax_kiln.platforms import is_kiln, selected
from jax_kiln.support.errors import FailedPrecondition

_FIRST_WITHOUT_COMPILING_THREAD = 0, 11, 2

_contexts = weakref.WeakSet[Any]()


def _replace_mlirs_threads() -> None:
    mlir.global_thread_pool = ir.ThreadPool()
    for context in _contexts:
        context.enable_multithreading(False)


def _refuse_to_compile(clients: Sequence[Any]) -> None:
    original = compiler.compile_or_get_cached

    def compile_or_get_cached(backend: Any, *args: Any, **kwargs: Any) -> Any:
        if backend in clients:
            raise FailedPrecondition(
                f"With jax {jax.__version__}, a forked process can run only what its parent has "
                'compiled. Update jax, or start processes with multiprocessing\'s "spawn" method.'
            )
        return original(backend, *args, **kwargs)

    compiler.compile_or_get_cached = compile_or_get_cached


def _keep_callbacks_off_xla() -> None:
    """JAX puts a callback's arguments on its `cpu` platform, and XLA's has lost its threads."""
    original = xla_bridge.local_devices

    def local_devices(*args: Any, **kwargs: Any) -> Any:
        is_for_callback = not args and kwargs == {"backend": "cpu"}
        return original(backend="kiln") if is_for_callback else original(*args, **kwargs)

    xla_bridge.local_devices = local_devices


def _settle() -> None:
    """Lets queued programs finish, once those that workers are compiling have their code."""
    if background := sys.modules.get("jax_kiln.runtime.background"):
        background.errands.wait()
    lib.kiln_settle_before_fork()


def _recover() -> None:
    lib.kiln_recover_after_fork()
    # These would join their threads when they are freed. kiln starts XLA's client, for callbacks.
    for owner in (mlir.global_thread_pool, *xla_bridge._backends.values()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    _replace_mlirs_threads()
    if "kiln" in selected() and "kiln" in xla_bridge._backends:
        _keep_callbacks_off_xla()
    if jax.__version_info__ < _FIRST_WITHOUT_COMPILING_THREAD:
        _refuse_to_compile(list(filter(is_kiln, xla_bridge._backends.values())))


def open_gate(platforms: Sequence[str]) -> None:
    start = mlir.JaxIrContext.__init__

    @functools.wraps(start)
    def start_and_remember(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        _contexts.add(self)

    mlir.JaxIrContext.__init__ = start_and_remember
    os.register_at_fork(before=_settle, after_in_child=_recover)
