import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_kiln.support import machine, workers
from jax_kiln.support.errors import Internal


def test_results_come_back_in_order_from_other_processes():
    assert workers.call_all(math.comb, [(n, 2) for n in range(6)]) == [0, 0, 1, 3, 6, 10]
    assert os.getpid() not in workers.call_all(os.getpid, [()])


def test_a_worker_that_fails_or_dies_is_an_error_and_the_next_call_works():
    with pytest.raises(Internal, match="ValueError"):
        workers.call_all(math.sqrt, [(-1,)])
    with pytest.raises(Internal, match="without an answer"):
        workers.call_all(os._exit, [(3,)])
    assert workers.call_all(print, [("noise on standard output",)]) == [None]


def test_a_call_is_tried_once_more_after_its_worker_dies(tmp_path):
    count = f"log = open({str(tmp_path / 'log')!r}, 'ab', 0); log.write(b'.'); import os\n"
    assert workers.call_all(exec, [(count + "if log.tell() == 1: os._exit(1)", {})]) == [None]
    with pytest.raises(Internal, match="2 times"):
        workers.call_all(exec, [(count + "os._exit(1)", {})])
    assert (tmp_path / "log").read_text() == "...."


def test_workers_start_when_the_path_has_more_than_strings(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path, None])
    workers._pool.dismiss()
    assert workers.call_all(math.isqrt, [(9,)]) == [3]


def test_workers_can_be_imported_and_called_while_python_exits():
    script = """import atexit, math, threading
@atexit.register
def call():
    from jax_kiln.support import workers
    print(workers.call_all(math.isqrt, [(9,), (16,)]))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3, 4]\n"


def printed(code):
    """It returns only once the workers have let go of the program's standard error too."""
    imports = "import math, os, signal, sys, time\nfrom jax_kiln.support import workers\n"
    command = [sys.executable, "-X", "dev", "-c", imports + code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_workers_are_not_the_programs_children():
    code = """
from jax_kiln.support.teams import Team
with Team("math") as team:
    for _ in range(4):
        team.add("math", os.getpid, id)
workers.call_all(os.getpid, [()] * 4)
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("none")
"""
    assert printed(code) == "none"


def test_a_program_that_adopts_orphans_can_still_wait_for_all_its_children():
    code = """
import ctypes
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
(worker,) = workers.call_all(os.getpid, [()])
print(os.wait()[0] == worker, workers.call_all(math.isqrt, [(9,)]))
"""
    assert printed(code) == "True [3]"


def test_a_dead_worker_raises_no_sigpipe():
    code = """
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
workers.Worker.has_ended = lambda self: False  # As when it dies just after that look.
os.kill(*workers.call_all(os.getpid, [()]), signal.SIGKILL)
print(workers.call_all(len, [(bytes(1 << 24),)]))
"""
    assert printed(code) == f"[{1 << 24}]"


def test_a_default_timeout_for_sockets_does_not_apply():
    code = """
import socket
socket.setdefaulttimeout(1e-3)
print(workers.call_all(time.sleep, [(0.1,)]))
"""
    assert printed(code) == "[None]"


def test_a_busy_worker_ends_with_the_program():
    code = """
ending = f"import os, time; os.kill({os.getpid()}, {signal.SIGUSR1}); time.sleep(1000)"
signal.signal(signal.SIGUSR1, lambda *_: print("gone", flush=True) or os._exit(0))
workers.call_all(os.getpid, [()])
workers._call(exec, (ending, {}))
"""
    assert printed(code) == "gone"


def test_a_forked_child_has_workers_of_its_own():
    code = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
before = workers.call_all(os.getpid, [()])
if os.fork() == 0:
    print(workers.call_all(os.getpid, [()]) == before, flush=True)
    sys.exit()
os.wait()
print(workers.call_all(os.getpid, [()]) == before)
"""
    assert printed(code).split() == ["False", "True"]


@pytest.mark.parametrize(
    "name, value", [("frozen", True), ("executable", "/bin/sh"), ("executable", None)]
)
def test_without_an_interpreter_to_start_the_caller_does_the_work(monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    assert workers.call_all(os.getpid, [(), ()]) == [os.getpid()] * 2


def test_threads_share_as_many_workers_as_there_are_cores(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    slow = [("__import__('time').sleep(0.05) or __import__('os').getpid()", {})] * 3
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: workers.call_all(eval, slow), range(6)))
    workers._pool.dismiss()
    assert len({pid for pids in answers for pid in pids}) == 2
