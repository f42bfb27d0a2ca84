"""Which thread runs a program, and who waits for it."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from tests.helpers import ON_GPU, output_of
from tests.jax_plugin.test_effects import spread

cpu_only = pytest.mark.skipif(ON_GPU, reason="it is about CPU devices")

PRELUDE = """
import glob, queue, threading, time, jax, jax.numpy as jnp, numpy as np
from jax import lax
from jax.experimental import io_callback
from tests.jax_plugin.test_effects import spread
heavy = jax.jit(lambda x: lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x))
"""


@jax.jit
def slow(x):
    return lax.fori_loop(0, 50, lambda _, total: jnp.roll(total, 1) + x, jnp.zeros_like(x))


@cpu_only
def test_a_callback_on_one_device_has_run_on_the_callers_thread_when_the_call_returns():
    threads = []
    note = jax.jit(lambda x: jax.debug.callback(lambda _: threads.append(threading.get_ident()), x))
    x = jnp.ones(1 << 18)
    for count in range(1, 6):
        note(slow(x))  # Its argument is not ready.
        assert threads == [threading.get_ident()] * count


def test_a_call_on_several_devices_returns_before_its_callback_ends():
    may_finish = threading.Event()
    answer = jax.ShapeDtypeStruct((), bool)
    result = jax.jit(lambda x: x + io_callback(lambda: may_finish.wait(60), answer))(
        spread(np.ones(4))
    )
    assert not result.is_ready()
    assert jnp.add(np.ones(2), 2).tolist() == [3, 3]  # The callback holds up no other work.
    following = result * 2
    assert not following.is_ready()
    may_finish.set()
    assert following.tolist() == [4] * 4


def test_callbacks_on_one_device_and_on_several_keep_the_order_of_their_calls():
    seen = []
    note = jax.jit(lambda x, n: jax.debug.callback(lambda _, n: seen.append(int(n)), slow(x), n))
    arrays = spread(np.ones(8 if ON_GPU else 1 << 16)), jnp.ones(4)
    for n in range(8):
        note(arrays[n % 2], n)
    jax.effects_barrier()
    assert seen == list(range(8))


@pytest.mark.parametrize("consumer", ["jax.device_put", "spread"])
@pytest.mark.parametrize("producer", ["jax.device_put", "spread"])
def test_a_callback_may_wait_for_a_thread_that_uses_jax(consumer, producer):
    code = f"""
batches, asked = queue.Queue(), threading.Semaphore(0)
start = jnp.eye({2 if ON_GPU else 200})  # On a CPU, too much work for the caller's thread.
prepare = jax.jit(lambda x, n: (heavy(start * n)[0, 1] < 1) * x.sum() * n, donate_argnums=0)
def produce():
    for n in range(45):
        asked.acquire()
        batches.put(np.asarray(prepare({producer}(np.ones(4, "f")), n)))
def take():
    asked.release()
    return batches.get()
threading.Thread(target=produce, daemon=True).start()
step = jax.jit(lambda total: total + io_callback(take, jax.ShapeDtypeStruct((), "f")))
total = {consumer}(np.zeros(4, "f"))
for _ in range(45):  # More than a queue has room for.
    total = step(total)
print(np.asarray(total)[0])
"""
    assert output_of(PRELUDE + code) == "3960.0"


def test_a_callback_may_wait_for_a_thread_that_donates_the_programs_argument():
    code = """
from concurrent.futures import ThreadPoolExecutor
x, negate = jnp.ones(1 << 10) + 1, jax.jit(jnp.negative, donate_argnums=0)
def wait():
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: np.asarray(negate(x))[0]).result()
print(jax.jit(lambda y: (y * io_callback(wait, jax.ShapeDtypeStruct((), "f"))).max())(x))
"""
    assert output_of(PRELUDE + code) == "-4.0"


THREADS = """
def device_threads():
    return sum(open(x).read() == "kiln-device\\n" for x in glob.glob("/proc/self/task/*/comm"))
"""


@cpu_only
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_without_asynchronous_dispatch_no_program_for_one_device_is_queued(is_asynchronous):
    code = f"""
jax.config.update("jax_cpu_enable_async_dispatch", {is_asynchronous})
result = heavy(np.eye(400))
was_ready = result.is_ready()
result.block_until_ready()
print({is_asynchronous} or was_ready, device_threads())
"""
    assert output_of(PRELUDE + THREADS + code) == f"True {int(is_asynchronous)}"


@cpu_only
@pytest.mark.parametrize(
    "function",
    [
        "jax.scipy.linalg.schur",
        "lambda x: lax.while_loop(lambda x: x.sum() < 99, lambda x: 2 * x, x)",
    ],
    ids=["lapack", "loop"],
)
def test_a_program_without_an_estimate_stays_on_the_callers_thread_once_it_was_brief(function):
    code = f"""
import re
def wake_ups():
    texts = [open(x).read() for x in glob.glob("/proc/self/task/*/status")]
    (text,) = (x for x in texts if "kiln-device" in x)
    return int(re.search(r"\\nvoluntary_ctxt_switches:(.*)", text)[1])
brief, x = jax.jit({function}), jax.device_put(np.eye(3, dtype="f"))
jax.block_until_ready(brief(x))
before = wake_ups()
for _ in range(1000):
    jax.block_until_ready(brief(x))
print(wake_ups() - before)
"""
    assert int(output_of(PRELUDE + code)) < 200


@cpu_only
@pytest.mark.parametrize(
    "work",
    [
        "heavy(x)",
        "heavy(x).block_until_ready()",
        "jnp.negative(x)",
        "noted(x)",
        "endless(x)",
    ],
)
def test_python_exits_cleanly_while_a_daemon_thread_keeps_calling(work):
    code = f"""
x, has_called = jnp.eye(100), threading.Semaphore(0)
noted = jax.jit(lambda x: jax.debug.callback(lambda _: None, heavy(x)))
endless = jax.jit(lambda x: lax.while_loop(lambda x: x[0, 0] < 2, heavy, x))
def keep_calling():
    while True:
        {work}
        has_called.release()
threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(10):
    has_called.acquire()
print("done")
"""
    assert output_of(PRELUDE + code) == "done"


@cpu_only
def test_an_exit_waits_for_a_daemon_thread_that_is_busy_outside_python():
    code = """
import ctypes, os
has_called, libc, lock = threading.Event(), ctypes.CDLL(None), ctypes.c_int()
libc.pthread_spin_init(ctypes.byref(lock), 0), libc.pthread_spin_lock(ctypes.byref(lock))
def spin():
    jnp.negative(1).block_until_ready()
    has_called.set()
    libc.pthread_spin_lock(ctypes.byref(lock))
    os.write(1, b"done")
def release():
    time.sleep(0.2)
    libc.pthread_spin_unlock(ctypes.byref(lock))
for each in (spin, release):
    threading.Thread(target=each, daemon=True).start()
    has_called.wait()
"""
    assert output_of(PRELUDE + code) == "done"


@cpu_only
def test_a_handler_at_exit_may_still_use_a_daemon_thread():
    code = """
import atexit
asked, answers = queue.Queue(), queue.Queue()
atexit.register(lambda: print(asked.put(3) or answers.get()))  # It runs after kiln's.
def serve():
    for n in iter(asked.get, None):
        answers.put(int(jnp.add(n, 1)))
threading.Thread(target=serve, daemon=True).start()
print(asked.put(1) or answers.get())
"""
    assert output_of(PRELUDE + code).split() == ["2", "4"]
