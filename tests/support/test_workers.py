import math
import os
import sys

import pytest

from jax_kiln.support import workers
from jax_kiln.support.errors import Internal


def test_results_come_back_in_order_from_other_processes():
    assert workers.call_all(math.comb, [(n, 2) for n in range(6)]) == [0, 0, 1, 3, 6, 10]
    assert os.getpid() not in workers.call_all(os.getpid, [()])


def test_shared_calls_keep_their_order_and_raise_their_errors():
    def roots(numbers):
        with workers.SharedCalls(math.isqrt) as calls:
            answers = [calls.offer(n) for n in numbers]
        return [answer.result() for answer in answers]

    interval = sys.getswitchinterval()
    assert roots(n * n for n in range(50)) == list(range(50))
    with pytest.raises((ValueError, Internal), match="nonnegative"):
        roots([1, -1])
    assert sys.getswitchinterval() == interval


def test_a_worker_that_fails_or_dies_is_an_error_and_the_next_call_works():
    with pytest.raises(Internal, match="ValueError"):
        workers.call_all(math.sqrt, [(-1,)])
    with pytest.raises(Internal, match="status 3"):
        workers.call_all(os._exit, [(3,)])
    assert workers.call_all(print, [("noise on standard output",)]) == [None]
