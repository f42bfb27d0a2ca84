"""Lets Python exit cleanly, even while daemon threads are calling programs."""

import atexit
import ctypes
import sys
import threading
import time

from jax_kiln._native import lib
from jax_kiln.support import interrupts, machine

_PATIENCE_SECONDS = 1
_SECONDS_BETWEEN_LOOKS = 0.02


def _daemons() -> list[threading.Thread]:
    this = threading.current_thread()
    return [each for each in threading.enumerate() if each.daemon and each is not this]


def _resting_places(threads: list[threading.Thread]) -> list[object] | None:
    """Where each is, if all sleep. One that waits for a core also stays where it is."""
    if any(machine.is_runnable(each.native_id or 0) for each in threads):
        return None
    frames = sys._current_frames()
    return [(x, x.f_lasti) for each in threads if (x := frames.get(each.ident or 0))]


def _halt_daemons() -> None:
    """Gives them a moment to leave jaxlib, and to come to rest in their next call."""
    if not (daemons := _daemons()) or not lib.kiln_halt_other_callers():
        return
    deadline, before = time.monotonic() + _PATIENCE_SECONDS, None
    while time.monotonic() < deadline:
        interrupts.stop_all()
        lib.pjrt_wait_for_python_calls()
        now = _resting_places(daemons) if lib.kiln_all_are_idle() else None
        if now is not None and now == before:
            break
        before = now
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    if native_calls := sys.modules.get("jax_kiln.runtime.native_calls"):
        # A program that is still running needs its code and tables until the process has gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(native_calls.owners)))


class _AfterAllHandlers:
    """`atexit` lets go of this after its last handler, any of which may still need a daemon."""

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # Not when a program clears the handlers.
            _halt_daemons()


def wait_for_work() -> None:
    """Waits for the programs that are queued now, but not for those of daemon threads."""
    daemons = [each.native_id for each in _daemons() if each.native_id]
    lib.kiln_drain_all(daemons, len(daemons))


def prepare() -> None:
    atexit.register(lambda last: None, _AfterAllHandlers())
