"""Worker processes for compilers that cannot use threads.

`multiprocessing` would import the user's main module in each of them, or fork a process that has
threads. These start from a bare interpreter, are not the program's children, and end when it
hangs up. Where there is no interpreter to start, the calling thread does the work.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax_kiln.support import machine, version
from jax_kiln.support.errors import Internal, KilnError
from jax_kiln.support.garbage import without_garbage_collection

Result = TypeVar("Result")

JOBS_WORTH_AN_IMPORT = 4
BROKEN = EOFError, OSError, pickle.UnpicklingError
"""What talking to a worker that has ended may raise."""

_MOST_WORKERS = 16
_ATTEMPTS = 2
_LENGTH_BYTES = 8
_SHELL = "/bin/sh"
_ADOPTED_IDLE_SECONDS = 2

_is_worker = False


@functools.cache
def _can_start(interpreter: str, shell: str) -> bool:
    is_python = "python" in os.path.basename(os.path.realpath(interpreter)).lower()
    return is_python and os.path.isfile(interpreter) and os.path.isfile(shell)


def most_workers() -> int:
    """0 in a worker, and where `sys.executable` is a frozen or embedding application."""
    is_frozen = getattr(sys, "frozen", False)
    if _is_worker or is_frozen or not _can_start(sys.executable or "", _SHELL):
        return 0
    return min(machine.usable_cores(), _MOST_WORKERS)


class Worker:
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
        self._answers = open(self._socket.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._group, self.modules = shell.pid, set[str]()

    def send(self, request: bytes) -> None:
        framed = len(request).to_bytes(_LENGTH_BYTES) + request
        self._socket.sendall(framed, socket.MSG_NOSIGNAL)  # SIGPIPE may end the program.

    def receive(self) -> Any:
        """Its answer to the oldest request that has had none."""
        return pickle.load(self._answers)

    def ask(self, request: bytes) -> Any:
        self.send(request)
        return self.receive()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns the function's result, or else a `KilnError`."""
        return self.ask(pickle.dumps((function, args)))

    def prepare(self, module: str, must_be_ours: bool = False) -> None:
        """Has it import `module`, which is then among its `modules`."""
        digest = version.compiler_digest() if must_be_ours else None
        if module not in self.modules and self.call(_import, module, digest) is True:
            self.modules.add(module)

    def has_ended(self) -> bool:
        return _is_readable(self._socket.fileno(), 0)

    def break_off(self) -> None:
        """Ends it, even while another thread is waiting for its answer."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def hang_up(self) -> None:
        self._socket.close()
        with contextlib.suppress(ChildProcessError):  # Only an adopted worker is ours to reap.
            os.waitpid(-self._group, os.WNOHANG)


class _Pool:
    """All of this process's workers, which all of its compiling threads share."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._idle, self._busy = list[Worker](), set[Worker]()

    def take(self, most: int, is_wanted: Callable[[], bool] = lambda: True) -> Worker | None:
        """An idle worker or a new one, once fewer than `most` are busy, if there can be one."""
        with self.changed:
            while is_wanted() and 0 < most <= len(self._busy):
                self.changed.wait()
            if not is_wanted() or len(self._busy) >= most:
                return None
            while self._idle and self._idle[-1].has_ended():
                self._idle.pop().hang_up()
            try:
                worker = self._idle.pop() if self._idle else Worker()
            except OSError:  # The system has no process or file to give.
                return None
            self._busy.add(worker)
            return worker

    def take_prepared(self, module: str, most: int) -> Worker | None:
        with self.changed:
            prepared = (
                x for x in reversed(self._idle) if module in x.modules and not x.has_ended()
            )
            if len(self._busy) >= most or not (worker := next(prepared, None)):
                return None
            self._idle.remove(worker)
            self._busy.add(worker)
            return worker

    def give_back(self, worker: Worker, is_sound: bool) -> None:
        with self.changed:
            self._busy.discard(worker)
            if is_sound:
                self._idle.append(worker)
            else:
                worker.hang_up()
            self.changed.notify_all()

    @contextlib.contextmanager
    def returning(self, worker: Worker) -> Iterator[None]:
        """Takes back a worker that was taken, unless it may be in the middle of an answer."""
        is_sound = False
        try:
            yield
            is_sound = True
        finally:
            self.give_back(worker, is_sound)

    def dismiss(self) -> None:
        with self.changed:
            while self._idle:
                self._idle.pop().hang_up()

    def leave_to_parent(self) -> None:
        for worker in (*self._idle, *self._busy):
            worker.hang_up()


_pool = _Pool()
_one_at_a_time = threading.RLock()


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


def answer(function: Callable[..., Result], args: Sequence[Any] = ()) -> Result | KilnError:
    """What a worker would answer to a call."""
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
        if not (worker := _pool.take(most_workers())):
            with _one_at_a_time:
                return answer(function, args)
        with contextlib.suppress(*BROKEN), _pool.returning(worker):
            return worker.ask(request)
    return Internal(f"A compiler process ended without an answer, {_ATTEMPTS} times in a row.")


def _call(function: Callable[..., Result], args: Sequence[Any]) -> Result:
    result: Result = _answer_from_any(function, args)
    if isinstance(result, KilnError):
        raise result
    return result


def call_all(function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> list[Result]:
    """Calls `function` with each of `calls`, side by side, and returns the results in order.

    It must be importable by name, from a module that is quick to import.
    """
    most = most_workers()
    if most < 2 or not threading.main_thread().is_alive():  # At exit Python starts no threads.
        return [_call(function, args) for args in calls]
    from concurrent.futures import ThreadPoolExecutor  # Nor can it be imported then.

    with ThreadPoolExecutor(most) as threads:
        return list(threads.map(lambda args: _call(function, args), calls))


@contextlib.contextmanager
def hired(most: int, is_wanted: Callable[[], bool] = lambda: True) -> Iterator[Worker | None]:
    """A worker, once fewer than `most` are busy. If it breaks, the block ends quietly."""
    if not (worker := _pool.take(most, is_wanted)):
        yield None
        return
    with contextlib.suppress(*BROKEN), _pool.returning(worker):
        yield worker


def take_prepared(module: str, most: int) -> Worker | None:
    """An idle worker that has imported `module`, if fewer than `most` are busy."""
    return _pool.take_prepared(module, most)


def give_back(worker: Worker, is_sound: bool) -> None:
    _pool.give_back(worker, is_sound)


def stop_hiring() -> None:
    """Ends the waits of those who no longer want a worker. No shell is left running after it."""
    with _pool.changed:
        _pool.changed.notify_all()


def _import(module: str, digest: str | None) -> bool:
    """Returns whether this is the program's compiler, whose files may have changed since."""
    importlib.import_module(module)
    gc.freeze()
    return not digest or digest == version.compiler_digest()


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
    global _is_worker
    _is_worker, connection = True, os.dup(1)
    # What a compiler prints is not an answer.
    os.dup2(2 if sys.stderr else os.open(os.devnull, os.O_WRONLY), 1)
    threading.Thread(target=_end_on_hang_up, args=[connection], daemon=True).start()
    channel = socket.socket(fileno=connection)
    with contextlib.suppress(OSError):  # The program has gone.
        # A container's first process adopts all orphans, and then `os.wait` does wait for us.
        while _is_readable(connection, _ADOPTED_IDLE_SECONDS) or os.getppid() != program:
            # No more is read than this request, or the next would not show as readable.
            if not (header := channel.recv(_LENGTH_BYTES, socket.MSG_WAITALL)):
                break
            request = channel.recv(int.from_bytes(header), socket.MSG_WAITALL)
            with without_garbage_collection():  # That can wait until the answer has left.
                channel.sendall(pickle.dumps(answer(_perform, [request])))
    os._exit(0)


def _perform(request: bytes) -> Any:
    function, args = pickle.loads(request)
    return function(*args)
