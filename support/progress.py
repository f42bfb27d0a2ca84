"""A line on the terminal that says what a long compile or measurement is doing."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 1.0
_TICK_SECONDS = 0.2
_ERASE = "\r\x1b[K"

_lock = threading.Lock()
_activities: list[tuple[str, float]] = []
_step = ""
_is_drawn = False


def printable(text: str) -> str:
    """A name from the program must not be able to send the terminal commands."""
    return "".join(c if c.isprintable() else "?" for c in text)


def step(name: str) -> None:
    global _step
    _step = name


@contextlib.contextmanager
def doing(activity: str) -> Iterator[None]:
    global _is_drawn
    entry = activity, time.perf_counter()
    _activities.append(entry)
    try:
        yield
    finally:
        with _lock:
            _activities.remove(entry)
            step("")
            if _is_drawn:
                print(_ERASE, end="", file=sys.__stderr__, flush=True)
            _is_drawn = False


def _draw() -> None:
    global _is_drawn
    with _lock:
        if (
            _activities
            and (seconds := time.perf_counter() - _activities[-1][1]) > _PATIENCE_SECONDS
        ):
            text = f"kiln: {_activities[-1][0]}, {seconds:.0f} s{_step and f' ({_step})'}"
            width = (os.get_terminal_size(2).columns or 80) - 1
            print(_ERASE + printable(text)[:width], end="", file=sys.__stderr__, flush=True)
            _is_drawn = True


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Outside this, or without a terminal, nothing is drawn."""
    finished = threading.Event()

    def tick() -> None:
        while not finished.wait(_TICK_SECONDS):
            _draw()

    if os.isatty(2):
        threading.Thread(target=tick, name="kiln-progress", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
