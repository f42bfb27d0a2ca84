import math
import os
import subprocess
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


def test_a_call_is_tried_once_more_after_its_worker_dies(tmp_path):
    count = f"log = open({str(tmp_path / 'log')!r}, 'ab', 0); log.write(b'.'); import os\n"
    assert workers.call_all(exec, [(count + "if log.tell() == 1: os._exit(1)", {})]) == [None]
    with pytest.raises(Internal, match="status 1, 2 times"):
        workers.call_all(exec, [(count + "os._exit(1)", {})])
    assert (tmp_path / "log").read_text() == "...."


def test_workers_start_when_the_path_has_more_than_strings(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path, None])
    workers._dismiss()
    assert workers.call_all(math.isqrt, [(9,)]) == [3]


def test_workers_can_be_called_while_python_exits():
    script = """import atexit, math
from jax_kiln.support import workers
atexit.register(lambda: print(workers.call_all(math.isqrt, [(9,), (16,)])))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3, 4]\n"
