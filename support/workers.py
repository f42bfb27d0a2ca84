"""Worker processes for compilers that cannot use threads.

`multiprocessing` would import the user's main module in each of them, or fork a process that has
threads. These start from a bare interpreter, and end when their input closes.
"""

import atexit
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

from jax_kiln.support import interrupts, machine
from jax_kiln.support.errors import Internal, KilnError

Result = TypeVar("Result")

_MOST_WORKERS = 16
_ATTEMPTS = 2
_SWITCH_SECONDS = 2e-4  # Python's usual 5 ms would leave a worker idle while its thread waits.

_idle: list["subprocess.Popen[bytes]"] = []
os.register_at_fork(after_in_child=_idle.clear)


def _start() -> "subprocess.Popen[bytes]":
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(each for each in sys.path if each and isinstance(each, str)),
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


def _ask(worker: "subprocess.Popen[bytes]", request: bytes) -> Any:
    assert worker.stdin and worker.stdout
    worker.stdin.write(request)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def _call(function: Callable[..., Result], args: Sequence[Any]) -> Result:
    """A worker may be killed from outside, so a new one tries again. The call may be to blame."""
    request = pickle.dumps((function, args))
    for attempt in range(_ATTEMPTS):
        try:
            worker = _start() if attempt else _idle.pop()
        except IndexError:
            worker = _start()
        try:
            answer: Result = _ask(worker, request)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = _end(worker)
            continue
        _idle.append(worker)
        if isinstance(answer, KilnError):
            raise answer
        return answer
    raise Internal(f"A compiler process ended with status {status}, {_ATTEMPTS} times in a row.")


def _end(worker: "subprocess.Popen[bytes]", patience: float = 5) -> int:
    """Returns its status, which is its own if it was ending anyway."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        worker.wait(patience)
    worker.kill()
    with contextlib.suppress(OSError), worker:  # It closes the pipes.
        pass
    return worker.wait()


def call_all(function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> list[Result]:
    """`function` must be importable by name, from a module that is quick to import."""
    if not threading.main_thread().is_alive():  # Python is exiting, and starts no more threads.
        return [_call(function, args) for args in calls]
    with ThreadPoolExecutor(min(machine.usable_cores(), _MOST_WORKERS)) as pool:
        return list(pool.map(lambda args: _call(function, args), calls))


class SharedCalls(Generic[Result]):
    """Workers begin on calls while this thread is still making more, and then it joins in.

    It never waits for a worker to start, and without any it does all the work itself.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function, self._helpers = function, 0
        self._waiting = queue.SimpleQueue[tuple[Future[Result], Sequence[Any]] | None]()
        self._switch_interval = 0.0

    def __enter__(self) -> Self:
        return self

    def offer(self, *args: Any) -> Future[Result]:
        self._waiting.put((answer := Future[Result](), args))
        if self._helpers < min(machine.usable_cores(), _MOST_WORKERS) - 1:
            self._helpers += 1
            if (interval := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
                self._switch_interval = interval
                sys.setswitchinterval(_SWITCH_SECONDS)
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
                threading.Thread(target=self._help_out, daemon=True).start()
        return answer

    def _help_out(self) -> None:
        try:
            _call(_load, [self._function])
        except (Internal, OSError):
            return
        for answer, args in iter(self._waiting.get, None):
            try:
                answer.set_result(_call(self._function, args))
            except Exception as error:
                answer.set_exception(error)

    def _unclaimed(self) -> Iterator[tuple[Future[Result], Sequence[Any]]]:
        with contextlib.suppress(queue.Empty):
            yield from iter(self._waiting.get_nowait, None)

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            for answer, args in () if kind else self._unclaimed():
                interrupts.check()
                answer.set_result(self._function(*args))
        finally:
            list(self._unclaimed())
            for _helper in range(self._helpers):
                self._waiting.put(None)
            if self._switch_interval:
                sys.setswitchinterval(self._switch_interval)


def _load(function: object) -> None:
    """Nothing: receiving the function has imported its module."""


@atexit.register
def _dismiss() -> None:
    """Closing its input would not do: a forked child may hold that open too."""
    while _idle:
        _end(_idle.pop(), patience=0)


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
