"""Shares a compile's jobs between its thread and worker processes."""

import collections
import contextlib
import gc
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from jax_kiln.support import interrupts, workers

Result = TypeVar("Result")

_SWITCH_SECONDS = 2e-4  # Python's usual 5 ms would leave a worker idle while its thread waits.


class _Job(NamedTuple):
    stage: str
    function: Callable[[], Any]
    then: Callable[[Any], None]


class Team:
    """Jobs go through stages, each named after the module that a worker needs for it.

    This thread takes the earliest stage's jobs, and workers take the latest that they are ready
    for. It never waits for a worker to start, and without any it does all the work itself.
    """

    def __init__(self, *stages: str) -> None:
        self._waiting = {stage: collections.deque[_Job]() for stage in stages}
        self._added, self._open = collections.Counter[str](), collections.Counter[str]()
        self._answers = queue.SimpleQueue[tuple[_Job, Any]]()
        self._changed, self._is_over = threading.Condition(), False
        self._helpers, self._most_helpers, self._usual_interval = 0, workers.most_workers() - 1, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        if self._helpers:
            workers.stop_hiring()
        if self._usual_interval:
            sys.setswitchinterval(self._usual_interval)

    def add(self, stage: str, job: Callable[[], Result], then: Callable[[Result], None]) -> None:
        """`job` may be pickled. `then` is called on this thread, within `finish`."""
        self._added[stage] += 1
        self._open[stage] += 1
        with self._changed:
            self._waiting[stage].append(_Job(stage, job, then))
            self._changed.notify_all()
        if self._helpers < min(self._most_helpers, self._open.total() // 2):
            self._start_helper()

    def finish(self, *stages: str) -> None:
        """Returns once the jobs of `stages` are done. One that fails in a worker is done here."""
        while any(self._open[stage] for stage in stages):
            interrupts.check()
            if self._answers.empty() and (job := self._claim(*stages)):
                answer = job.function()
            else:
                if self._answers.empty():
                    gc.collect(0)  # It is due after all that compiling made, and now there is time.
                job, answer = self._answers.get()
                answer = job.function() if isinstance(answer, Exception) else answer
            self._open[job.stage] -= 1
            job.then(answer)

    def _claim(self, *stages: str) -> _Job | None:
        with self._changed:
            return next((x.popleft() for stage in stages if (x := self._waiting[stage])), None)

    def _start_helper(self) -> None:
        if (interval := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
            self._usual_interval = interval
            sys.setswitchinterval(_SWITCH_SECONDS)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
            threading.Thread(target=self._help_out, args=[self._helpers], daemon=True).start()
        self._helpers += 1

    def _help_out(self, number: int) -> None:
        """The earlier stages are slow to import, so the first worker leaves that for afterwards."""
        *earlier, last = self._waiting
        with workers.hired(self._most_helpers, lambda: not self._is_over) as worker:
            if not worker:
                return
            worker.prepare(last)
            for stage in earlier * (number > 0):
                self._prepare(worker, stage)
            ready = [stage for stage in reversed(self._waiting) if stage in worker.modules]
            while job := self._wait_for_job(ready):
                answer: Any = OSError()
                try:
                    answer = worker.call(job.function)
                finally:
                    self._answers.put((job, answer))
            for stage in earlier:
                self._prepare(worker, stage)

    def _prepare(self, worker: workers.Worker, stage: str) -> None:
        if self._added[stage] >= workers.JOBS_WORTH_AN_IMPORT:
            worker.prepare(stage, must_be_ours=True)

    def _wait_for_job(self, stages: list[str]) -> _Job | None:
        with self._changed:
            while not self._is_over and not (job := self._claim(*stages)):
                self._changed.wait()
            return None if self._is_over else job
