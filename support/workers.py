"""Worker processes for compilers that cannot use threads.

`multiprocessing` would import the user's main module in each of them, or fork a process that has
threads. These start from a bare interpreter, and end when their input closes.
"""

import atexit
import collections
import contextlib
import functools
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from jax_kiln.support import interrupts, machine
from jax_kiln.support.errors import Internal, KilnError

Result = TypeVar("Result")

_MOST_WORKERS = 16

_idle: list["subprocess.Popen[bytes]"] = []
os.register_at_fork(after_in_child=_idle.clear)


def _start() -> "subprocess.Popen[bytes]":
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._serve()"]
    # A session of its own keeps the terminal's Ctrl-C away from it.
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    )


def _call(function: Callable[..., Result], args: Sequence[Any]) -> Result:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _start()
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((function, args), worker.stdin)
        worker.stdin.flush()
        answer: Result = pickle.load(worker.stdout)
    except (EOFError, OSError):
        raise Internal(f"A compiler process ended with status {worker.wait()}.") from None
    _idle.append(worker)
    if isinstance(answer, KilnError):
        raise answer
    return answer


def call_all(function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> list[Result]:
    """`function` must be importable by name, from a module that is quick to import."""
    with ThreadPoolExecutor(min(machine.usable_cores(), _MOST_WORKERS)) as pool:
        return list(pool.map(lambda args: _call(function, args), calls))


def share_calls(function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> list[Result]:
    """Like `call_all`, but this thread works too, and never waits for a worker to start."""
    waiting = collections.deque((Future[Result](), args) for args in calls)
    answers = [answer for answer, _ in waiting]

    def work(call: Callable[[Sequence[Any]], Result]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                answer, args = waiting.popleft()
                try:
                    answer.set_result(call(args))
                except Exception as error:
                    answer.set_exception(error)

    def help_out() -> None:
        with contextlib.suppress(Internal, OSError):  # Without a worker, this thread does it all.
            _call(_load, [function])
            work(functools.partial(_call, function))

    for _ in range(min(machine.usable_cores(), _MOST_WORKERS, len(calls)) - 1 if calls[1:] else 0):
        threading.Thread(target=help_out, daemon=True).start()

    def call_here(args: Sequence[Any]) -> Result:
        interrupts.check()
        return function(*args)

    try:
        work(call_here)
    finally:
        waiting.clear()
    return [answer.result() for answer in answers]


def _load(function: object) -> None:
    """Nothing: receiving the function has imported its module."""


@atexit.register
def _dismiss() -> None:
    while _idle:
        _idle.pop().communicate()


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a compiler prints is not an answer.
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        try:
            function, args = pickle.load(requests)
            answer = function(*args)
        except KilnError as error:
            answer = error
        except Exception:
            answer = Internal(f"A bug in kiln; please report it:\n{traceback.format_exc()}")
        try:
            pickle.dump(answer, answers)
            answers.flush()
        except BrokenPipeError:  # The parent has gone.
            os._exit(0)
