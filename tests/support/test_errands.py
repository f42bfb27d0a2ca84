import functools
import os
import signal
import time

import pytest

from jax_kiln.support import workers
from jax_kiln.support.errands import Errands
from jax_kiln.support.errors import Internal
from tests.support.test_teams import evaluating, one_fresh_worker  # noqa: F401


@pytest.fixture
def errands():
    """With a worker that is ready, and whose number is their `pid`."""
    errands = Errands("json")
    while not (answer := errands.offer(os.getpid)):
        time.sleep(0.01)
    errands.pid = answer.result()
    yield errands
    errands.wait()


def test_a_few_calls_start_no_worker():
    errands = Errands("json")
    assert not any(errands.offer(os.getpid) for _ in range(workers.JOBS_WORTH_AN_IMPORT - 1))
    assert not errands._is_preparing and not workers._pool._idle and not workers._pool._busy


def test_a_worker_takes_only_so_many_and_each_gets_its_own_answer(errands):
    os.kill(errands.pid, signal.SIGSTOP)
    answers = [errands.offer(functools.partial(pow, n, 2)) for n in range(20)]
    os.kill(errands.pid, signal.SIGCONT)
    taken = [each.result() for each in answers if each]
    assert errands.pid != os.getpid() and taken == [n * n for n in range(8)]


def test_requests_and_answers_that_fill_the_connection_do_not_block_each_other(errands):
    answers = [errands.offer(functools.partial(bytes, bytes([n]) * 3_000_000)) for n in range(6)]
    assert [set(each.result()) for each in answers] == [{n} for n in range(6)]


def test_a_failure_is_an_answer_and_the_worker_goes_on(errands):
    failure = errands.offer(evaluating("1 / 0")).result()
    assert isinstance(failure, Internal) and "ZeroDivisionError" in str(failure)
    assert errands.offer(os.getpid).result() == errands.pid


def test_a_call_that_fails_only_in_the_worker_is_made_here(errands):
    assert (
        errands.offer(evaluating(f"0 // (__import__('os').getpid() - {errands.pid})")).result() == 0
    )


def test_the_calls_of_a_killed_worker_are_made_here(errands):
    os.kill(errands.pid, signal.SIGSTOP)
    answers = [errands.offer(os.getpid) for _ in range(3)]
    os.kill(errands.pid, signal.SIGKILL)
    assert [each.result() for each in answers] == [os.getpid()] * 3


def test_an_interrupt_in_the_middle_of_a_request_loses_no_other_call(errands):
    def send_half(worker, request):
        worker._socket.sendall(b"\0")
        raise KeyboardInterrupt

    os.kill(errands.pid, signal.SIGSTOP)
    earlier = errands.offer(functools.partial(pow, 3, 2))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers.Worker, "send", send_half)
        errands.offer(os.getpid)
    os.kill(errands.pid, signal.SIGCONT)
    assert earlier.result() == 9


def test_a_worker_starts_no_workers(errands):
    assert errands.offer(workers.most_workers).result() == 0
