"""Calls that worker processes make while the program goes on.

Nobody waits for a worker here. A call that none can take soon is left to whoever offered it.
"""

import collections
import contextlib
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from jax_kiln.support import workers
from jax_kiln.support.errors import KilnError

Result = TypeVar("Result")

_MOST_PER_WORKER = 8  # Beyond these, the caller is better off making its own calls.


class _Errand(NamedTuple):
    call: Callable[[], Any]
    answer: Future[Any]


def _start_thread(body: Callable[..., None], *args: object) -> bool:
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
        threading.Thread(target=body, args=args, name="kiln-errands", daemon=True).start()
        return True
    return False


class Errands:
    """Of workers that have imported `module`. A fork waits until they are done."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._start_afresh()
        os.register_at_fork(
            before=self._hold_when_done,
            after_in_parent=lambda: self._changed.release(),
            after_in_child=self._start_afresh,
        )

    def _start_afresh(self) -> None:
        self._changed = threading.Condition()
        self._sending = threading.RLock()  # A sender may have to wait until answers are taken.
        self._queues: dict[workers.Worker, collections.deque[_Errand]] = {}
        self._delayed, self._is_preparing = 0, False

    def _hold_when_done(self) -> None:
        self._changed.acquire()
        self.wait()

    def are_done(self) -> bool:
        return not self._queues

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(self.are_done)

    def offer(self, call: Callable[[], Result]) -> Future[Result | KilnError] | None:
        """The answer to come, if a worker has taken `call`, which is pickled."""
        errand, worker = _Errand(call, Future()), None
        with self._sending:
            try:
                with self._changed:
                    if not (worker := self._free_worker()):
                        return None
                    self._queues[worker].append(errand)
                worker.send(pickle.dumps((call, ())))
            except BaseException as error:
                if worker:
                    worker.break_off()  # Its thread would wait for an answer to half a request.
                if not isinstance(error, OSError):
                    raise
        return errand.answer

    def _free_worker(self) -> workers.Worker | None:
        most = workers.most_workers() - 1
        if worker := workers.take_prepared(self._module, most):
            if _start_thread(self._take_answers, worker):
                self._queues[worker] = collections.deque()
                return worker
            workers.give_back(worker, is_sound=True)
        least_busy = min(self._queues, key=lambda x: len(self._queues[x]), default=None)
        waiting = len(self._queues[least_busy]) if least_busy else _MOST_PER_WORKER
        self._delayed += waiting > 1
        is_due = self._delayed >= workers.JOBS_WORTH_AN_IMPORT and len(self._queues) < most
        if is_due and not self._is_preparing:
            self._is_preparing = _start_thread(self._prepare, most)
        return least_busy if waiting < _MOST_PER_WORKER else None

    def _prepare(self, most: int) -> None:
        with workers.hired(most) as worker:
            if worker:
                worker.prepare(self._module, must_be_ours=True)
        with self._changed:
            self._delayed, self._is_preparing = 0, False

    def _take_answers(self, worker: workers.Worker) -> None:
        """This thread makes the calls that fail there, and all of them if the worker breaks."""
        is_sound = True
        while errand := self._next(worker, is_sound):
            answer: Any = OSError()
            try:
                answer = worker.receive() if is_sound else answer
            except workers.BROKEN:
                is_sound = False
                worker.break_off()
            is_failure = isinstance(answer, Exception)
            errand.answer.set_result(workers.answer(errand.call) if is_failure else answer)
            self._queues[worker].popleft()

    def _next(self, worker: workers.Worker, is_sound: bool) -> _Errand | None:
        """The worker's oldest errand. Without one, it goes back to the pool."""
        with self._changed:
            if self._queues.get(worker):
                return self._queues[worker][0]
            self._queues.pop(worker, None)
            workers.give_back(worker, is_sound)
            self._changed.notify_all()
        return None
