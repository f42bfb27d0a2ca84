"""Worker processes for compilers that cannot use threads.

`multiprocessing` would import the user's main module in each of them, or fork a process that has
threads. These start from a bare interpreter, are not the program's children, and end when it
hangs up. Where there is no interpreter to start, the calling thread does the work.
"""

import atexit
import contextlib
import functools
import os
import pickle
import queue
import select
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, BinaryIO, Generic, Self, TypeVar

from jax_kiln.support import interrupts, machine
from jax_kiln.support.errors import Internal, KilnError

Result = TypeVar("Result")

_MOST_WORKERS = 16
_ATTEMPTS = 2
_SWITCH_SECONDS = 2e-4  # Python's usual 5 ms would leave a worker idle while its thread waits.
_SHELL = "/bin/sh"
_ADOPTED_IDLE_SECONDS = 2


@functools.cache
def _can_start(interpreter: str, shell: str) -> bool:
    is_python = "python" in os.path.basename(os.path.realpath(interpreter)).lower()
    return is_python and os.path.isfile(interpreter) and os.path.isfile(shell)


def _most_workers() -> int:
    """0 in a frozen or embedding application, where `sys.executable` is that application."""
    if getattr(sys, "frozen", False) or not _can_start(sys.executable or "", _SHELL):
        return 0
    return min(machine.usable_cores(), _MOST_WORKERS)


class _Worker:
    """A connection to one process. A shell starts it and leaves, so `os.wait` never sees it."""

    def __init__(self) -> None:
        paths = os.pathsep.join(each for each in sys.path if each and isinstance(each, str))
        code = f"import {__name__}; {__name__}._serve({os.getpid()})"
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.setblocking(True)  # Whatever the program's default timeout for sockets is.
            shell = subprocess.Popen(
                [_SHELL, "-c", '"$@" &', "kiln", sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # It keeps the terminal's Ctrl-C away.
            )
            shell.wait()
            self._socket = ours.dup()
        self._socket.setblocking(True)
        self._group = shell.pid

    def ask(self, request: bytes) -> Any:
        self._socket.sendall(request, socket.MSG_NOSIGNAL)  # SIGPIPE may end the program.
        with open(self._socket.fileno(), "rb", closefd=False) as answers:
            return pickle.load(answers)

    def has_ended(self) -> bool:
        return _is_readable(self._socket.fileno(), 0)

    def hang_up(self) -> None:
        self._socket.close()
        with contextlib.suppress(ChildProcessError):  # Only an adopted worker is ours to reap.
            os.waitpid(-self._group, os.WNOHANG)


class _Pool:
    """All of this process's workers, which all of its compiling threads share."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._idle, self._busy = list[_Worker](), set[_Worker]()

    def take(self, waits: bool = True) -> _Worker | None:
        """An idle worker or a new one. None if there can be none, or else none without waiting."""
        most = _most_workers()
        with self.changed:
            while waits and 0 < most <= len(self._busy):
                self.changed.wait()
            if len(self._busy) >= most:
                return None
            while self._idle and self._idle[-1].has_ended():
                self._idle.pop().hang_up()
            try:
                worker = self._idle.pop() if self._idle else _Worker()
            except OSError:  # The system has no process or file to give.
                return None
            self._busy.add(worker)
            return worker

    def ask(self, worker: _Worker, request: bytes) -> Any:
        """Gives a worker that was taken one request, and takes it back if it answers."""
        has_answered = False
        try:
            answer, has_answered = worker.ask(request), True
            return answer
        finally:
            with self.changed:
                self._busy.discard(worker)
                if has_answered:
                    self._idle.append(worker)
                else:
                    worker.hang_up()
                self.changed.notify_all()

    def dismiss(self) -> None:
        with self.changed:
            while self._idle:
                self._idle.pop().hang_up()

    def leave_to_parent(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.hang_up()


_pool = _Pool()
_one_at_a_time = threading.RLock()
_BROKEN = EOFError, OSError, pickle.UnpicklingError


def _start_afresh() -> None:
    global _pool, _one_at_a_time
    _pool.leave_to_parent()
    _pool, _one_at_a_time = _Pool(), threading.RLock()


# A fork in the middle of a start would hold pipes open that the start waits on.
os.register_at_fork(
    before=lambda: _pool.changed.acquire(),
    after_in_parent=lambda: _pool.changed.release(),
    after_in_child=_start_afresh,
)
atexit.register(lambda: _pool.dismiss())


def _answer(function: Callable[..., Result], args: Sequence[Any]) -> Result | KilnError:
    try:
        return function(*args)
    except KilnError as error:
        return error
    except Exception:
        return Internal(f"A bug in kiln; please report it:\n{traceback.format_exc()}")


def _answer_from_any(function: Callable[..., Result], args: Sequence[Any]) -> Any:
    """A worker may be killed from outside, so another tries again. The call may be to blame."""
    request = pickle.dumps((function, args))
    for _ in range(_ATTEMPTS):
        if not (worker := _pool.take()):
            with _one_at_a_time:
                return _answer(function, args)
        with contextlib.suppress(*_BROKEN):
            return _pool.ask(worker, request)
    return Internal(f"A compiler process ended without an answer, {_ATTEMPTS} times in a row.")


def _call(function: Callable[..., Result], args: Sequence[Any]) -> Result:
    answer: Result = _answer_from_any(function, args)
    if isinstance(answer, KilnError):
        raise answer
    return answer


def call_all(function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> list[Result]:
    """Calls `function` with each of `calls`, side by side, and returns the results in order.

    It must be importable by name, from a module that is quick to import.
    """
    most = _most_workers()
    if most < 2 or not threading.main_thread().is_alive():  # At exit Python starts no threads.
        return [_call(function, args) for args in calls]
    from concurrent.futures import ThreadPoolExecutor  # Nor can it be imported then.

    with ThreadPoolExecutor(most) as threads:
        return list(threads.map(lambda args: _call(function, args), calls))


class SharedCalls(Generic[Result]):
    """Workers begin on calls while this thread is still making more, and then it joins in.

    It never waits for a worker to start, and without any it does all the work itself.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function, self._helpers = function, 0
        self._most_helpers = _most_workers() - 1
        self._waiting = queue.SimpleQueue[tuple[Future[Result], Sequence[Any]] | None]()
        self._switch_interval = 0.0
        self._hiring, self._is_over = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def offer(self, *args: Any) -> Future[Result]:
        self._waiting.put((answer := Future[Result](), args))
        if self._helpers < self._most_helpers:
            self._helpers += 1
            if (interval := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
                self._switch_interval = interval
                sys.setswitchinterval(_SWITCH_SECONDS)
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
                threading.Thread(target=self._help_out, daemon=True).start()
        return answer

    def _help_out(self) -> None:
        request = pickle.dumps((_load, [self._function]))
        with self._hiring:
            worker = None if self._is_over else _pool.take(waits=False)
        try:
            if not worker or isinstance(_pool.ask(worker, request), KilnError):
                return
        except _BROKEN:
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
            with self._hiring:  # No shell is left for the program to find.
                self._is_over = True


def _load(function: object) -> None:
    """Nothing: receiving the function has imported its module."""


def _is_readable(file: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(file, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _end_on_hang_up(connection: int) -> None:
    """Even in the middle of a call, since whoever reads the program's errors waits for us."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    poll.poll()
    os._exit(0)


def _serve(program: int) -> None:
    connection = os.dup(1)
    # What a compiler prints is not an answer.
    os.dup2(2 if sys.stderr else os.open(os.devnull, os.O_WRONLY), 1)
    threading.Thread(target=_end_on_hang_up, args=[connection], daemon=True).start()
    requests, answers = open(connection, "rb"), open(os.dup(connection), "wb")  # noqa: SIM115
    with contextlib.suppress(OSError):  # The program has gone.
        # A container's first process adopts all orphans, and then `os.wait` does wait for us.
        while _is_readable(connection, _ADOPTED_IDLE_SECONDS) or os.getppid() != program:
            if not requests.peek(1):
                break
            pickle.dump(_answer(_perform, [requests]), answers)
            answers.flush()
    os._exit(0)


def _perform(requests: BinaryIO) -> Any:
    function, args = pickle.load(requests)
    return function(*args)
