import functools
import math
import os
import sys
import time

import pytest

from jax_kiln.support import machine, version, workers
from jax_kiln.support.teams import Team


@pytest.fixture(autouse=True)
def one_fresh_worker():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "usable_cores", lambda: 2)
        patch.setattr(workers, "_pool", pool := workers._Pool())
        yield patch
        pool.dismiss()


def evaluating(expression):
    return functools.partial(eval, expression, {})


SLOW_PID = evaluating("__import__('time').sleep(0.01) or __import__('os').getpid()")


def processes_at(stage, job=SLOW_PID, count=20):
    with Team("json", "math") as team:
        pids = []
        for _ in range(count):
            team.add(stage, job, pids.append)
        team.finish(stage)
    assert len(pids) == count
    return set(pids)


def wait_for_imports():
    while workers._pool._busy:
        time.sleep(0.01)


def test_each_result_reaches_its_own_continuation_and_may_add_a_job():
    interval, roots = sys.getswitchinterval(), {}

    def root_of(number, square):
        team.add("math", functools.partial(math.isqrt, square), lambda x: roots.update({number: x}))

    with Team("json", "math") as team:
        for n in range(50):
            team.add("json", functools.partial(pow, n, 2), functools.partial(root_of, n))
        team.finish("json", "math")
    assert roots == {n: n for n in range(50)} and sys.getswitchinterval() == interval


def test_a_worker_joins_in_an_earlier_stage_from_the_next_team_on():
    assert processes_at("json") == {os.getpid()}
    wait_for_imports()
    assert len(processes_at("json", count=200)) == 2


def test_a_worker_with_other_sources_does_only_the_last_stage(one_fresh_worker):
    one_fresh_worker.setattr(version, "compiler_digest", lambda: "of the files before an upgrade")
    processes_at("json")
    wait_for_imports()
    assert processes_at("json") == {os.getpid()} and len(processes_at("math", count=200)) == 2


@pytest.mark.parametrize("failure", ["1 / 0", "__import__('os')._exit(1)"])
def test_a_job_that_fails_in_a_worker_is_done_here(failure):
    processes_at("math")
    wait_for_imports()
    is_here = f"__import__('time').sleep(0.01) or __import__('os').getpid() == {os.getpid()}"
    assert processes_at("math", evaluating(f"'here' if {is_here} else {failure}")) == {"here"}


def test_an_error_is_raised_as_it_is():
    with pytest.raises(ValueError, match="nonnegative"):
        processes_at("math", functools.partial(math.isqrt, -1))


def test_without_an_interpreter_to_start_the_caller_does_the_work(one_fresh_worker):
    one_fresh_worker.setattr(sys, "executable", None)
    assert processes_at("math") == {os.getpid()}
