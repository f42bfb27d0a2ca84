"""Things that happen to a process. Each case has its own, so that a hang or crash fails only it."""

import pytest

from tests.helpers import ON_GPU, output_of, run_python

pytestmark = pytest.mark.skipif(ON_GPU, reason="the emulator runs in Python's own threads")

PRELUDE = """
import collections, os, signal, threading, jax, jax.numpy as jnp
from jax import lax

def press_ctrl_c_soon():
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()

def carries_on():
    return jax.jit(lambda x: x * 7)(jnp.arange(3)).tolist() == [0, 7, 14]

signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def test_ctrl_c_stops_an_endless_loop_again_and_again():
    code = """
endless = jax.jit(lambda x: lax.while_loop(lambda x: x[0] < 2, jnp.cos, x))
endless = endless.lower(jnp.ones(9)).compile()
for _ in range(2):
    try:
        press_ctrl_c_soon()
        endless(jnp.ones(9)).block_until_ready()
    except KeyboardInterrupt:
        print(carries_on())
"""
    assert output_of(PRELUDE + code).split() == ["True", "True"]


@pytest.mark.skipif(ON_GPU, reason="a GPU's kernels hold only loops of a bounded length")
@pytest.mark.parametrize("shape", [(), (4096,)], ids=["alone", "in a batch"])
def test_ctrl_c_stops_nested_loops_that_are_one_kernel(shape):
    code = f"""
def inner(_, x):
    return lax.fori_loop(0, 2**31 - 1, lambda _, x: jnp.cos(x), x)
long = jax.jit(lambda x: lax.fori_loop(0, 2**31 - 1, inner, x)).lower(jnp.ones({shape})).compile()
print("while_fusion" in long.as_text())
try:
    press_ctrl_c_soon()
    long(jnp.ones({shape})).block_until_ready()
except KeyboardInterrupt:
    print(carries_on())
"""
    assert output_of(PRELUDE + code).split() == ["True", "True"]


@pytest.mark.parametrize("platform", ["kiln", "kiln_as_cpu"])
@pytest.mark.parametrize("steps", [1, 2**31 - 1], ids=["once", "in a long loop"])
def test_ctrl_c_inside_a_callback_is_a_keyboard_interrupt(platform, steps):
    code = f"""
import time
from jax.experimental import io_callback
presses = [signal.SIGINT]
def on_host(x):
    if presses:
        os.kill(os.getpid(), presses.pop())
        time.sleep(0.2)
    return x
def step(_, x):
    return io_callback(on_host, jax.ShapeDtypeStruct((), "f"), x, ordered=True)
try:
    jax.jit(lambda x: lax.fori_loop(0, {steps}, step, x))(1.0).block_until_ready()
    time.sleep(5)
except KeyboardInterrupt:
    print(carries_on())
"""
    assert output_of(PRELUDE + code, JAX_PLATFORMS=platform) == "True"


def test_ctrl_c_inside_a_pure_callback_is_a_keyboard_interrupt_on_jaxs_fast_path_too():
    code = """
def on_host(x):
    if x < 0:
        signal.raise_signal(signal.SIGINT)
    return x
call = jax.jit(lambda x: jax.pure_callback(on_host, x, x))
call(1.0), call(1.0)
try:
    call(-1.0)
    print("went on")
except KeyboardInterrupt:
    print(float(call(2.0)), carries_on())
"""
    assert output_of(PRELUDE + code) == "2.0 True"


def test_ctrl_c_stops_a_loop_that_was_brief_enough_for_the_callers_thread():
    code = """
until = jax.jit(lambda x, end: lax.while_loop(lambda x: x[0] < end, jnp.cos, x))
x = jnp.ones(9)
for _ in range(99):
    until(x, 0.0).block_until_ready()
try:
    press_ctrl_c_soon()
    until(x, 2.0).block_until_ready()
except KeyboardInterrupt:
    print(carries_on())
"""
    assert output_of(PRELUDE + code) == "True"


def test_ctrl_c_stops_a_long_compile():
    code = """
from jax_kiln.codegen.cpu import kernel_jobs
emitted, emit = [], kernel_jobs.translate
def emit_and_interrupt(*args):
    emitted.append(args)
    if len(emitted) == 3:
        signal.raise_signal(signal.SIGINT)
    return emit(*args)
kernel_jobs.translate = emit_and_interrupt
try:
    sums = jax.jit(lambda x: [x[:n].sum() for n in range(2, 100)])
    sums.lower(jax.ShapeDtypeStruct([100], "f")).compile()
except KeyboardInterrupt:
    print(len(emitted), carries_on())
"""
    assert output_of(PRELUDE + code) == "3 True"


def test_ctrl_c_while_the_compiler_loads_is_a_keyboard_interrupt():
    code = """
import sys
class Interrupts:
    def find_spec(self, name, *args):
        if name == "jax_kiln.runtime.executables":
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupts())
try:
    carries_on()
except KeyboardInterrupt:
    print(carries_on())
"""
    assert output_of(PRELUDE + code) == "True"


def test_a_handler_that_exits_during_a_compile_ends_the_process_with_its_status():
    code = """
import sys
from jax_kiln.codegen.cpu import kernel_jobs
emit = kernel_jobs.translate
kernel_jobs.translate = lambda *args: signal.raise_signal(signal.SIGTERM) or emit(*args)
signal.signal(signal.SIGTERM, lambda *args: sys.exit(7))
carries_on()
"""
    assert run_python(PRELUDE + code).returncode == 7


def test_a_view_of_a_result_may_last_until_python_exits():
    code = "import jax, numpy; view = jax.device_get(jax.jit(abs)(numpy.ones(1000, 'f')))"
    assert run_python(code, MALLOC_PERTURB_="165").returncode == 0  # Freed memory is overwritten.


def test_a_handler_of_the_users_own_cancels_nothing():
    code = """
carries_on()
presses = []
signal.signal(signal.SIGINT, lambda *_: presses.append(1))
def step(n):
    jax.experimental.io_callback(lambda: threading.Event().wait(0.1) or None, None)
    return n + 1
count = jax.jit(lambda n: lax.while_loop(lambda n: n < 15, step, n)).lower(0).compile()
press_ctrl_c_soon()
print(int(count(0)), presses)
"""
    assert output_of(PRELUDE + code) == "15 [1]"


def test_running_out_of_memory_names_the_size_and_the_largest_buffers():
    code = """
kept = jnp.zeros((1000, 3000)).block_until_ready()
try:
    jnp.zeros((1 << 24, 1 << 24)).block_until_ready()
except jax.errors.JaxRuntimeError as error:
    print(error, carries_on())
"""
    printed = output_of(PRELUDE + code)
    assert printed.startswith("RESOURCE_EXHAUSTED") and printed.endswith("True")
    assert str(4 << 48) in printed and "12000000 bytes (1000 x 3000)" in printed


def test_memory_kept_for_reuse_does_not_grow_with_the_number_of_devices():
    code = """
import numpy as np
from tests.fuzzing.soak import resident_mib

array = np.ones(64 << 20, np.uint8)
for device in jax.devices():
    jax.device_put(array, device).block_until_ready().delete()
    print(resident_mib())
"""
    resident = list(map(int, output_of(PRELUDE + code, JAX_NUM_CPU_DEVICES="8").split()))
    assert len(resident) == 8 and resident[-1] - resident[0] < 2 * 64


def holding_256_mib(array_kib, neighbour_kib):
    """Code that fills `arrays`, among other allocations that keep the heap from shrinking."""
    return f"""{PRELUDE}
import numpy as np
from tests.fuzzing.soak import resident_mib

np.ones(30 << 20, np.uint8)  # From now on glibc serves anything smaller from its heap.
array, arrays, neighbours = np.ones({array_kib} << 10, np.uint8), [], []
for _ in range((256 << 10) // {array_kib}):
    arrays.append(jax.device_put(array).block_until_ready())
    neighbours.append(np.empty({neighbour_kib} << 10, np.uint8))
"""


def test_memory_that_is_no_longer_kept_goes_back_to_the_system():
    code = """
too_large = jax.jit(lambda x: lax.broadcast(x, (1 << 24, 1 << 24))).lower(1.0).compile()
print(resident_mib())
arrays.clear()
try:
    too_large(1.0).block_until_ready()  # Running out of memory lets go of all that is kept.
except jax.errors.JaxRuntimeError:
    print(resident_mib())
"""
    full, emptied = map(int, output_of(holding_256_mib(8192, 4096) + code).split())
    assert full - emptied > 200


@pytest.mark.parametrize("kib", [512, 8192])
def test_memory_kept_for_reuse_is_let_go_by_an_idle_process(kib):
    code = """
import time
full = resident_mib()
arrays.clear()
for _ in range(600):
    time.sleep(0.1 * (full - resident_mib() <= 200))
print(full - resident_mib())
"""
    assert int(output_of(holding_256_mib(kib, 64) + code)) > 200


def test_an_untested_jax_gets_one_warning():
    code = """
import warnings, jax
jax.__version_info__ = 99, 0, 0
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    jax.numpy.ones(2) + 1
print(sum("kiln is tested with" in str(each.message) for each in caught))
"""
    assert output_of(code) == "1"


def test_asking_about_the_handler_disturbs_no_code_that_happens_to_be_running():
    code = """
signal.signal(signal.SIGINT, lambda *_: None)  # So that every run asks again.
Pair = collections.namedtuple("Pair", "x y")  # Its constructor runs without builtins.
count = jax.jit(lambda x: Pair(x, lax.while_loop(lambda n: n < 9, lambda n: n + 1, x)))
assert [int(count(n).y) for n in range(5)] == [9] * 5
print(carries_on())
"""
    assert output_of(PRELUDE + code) == "True"


def test_ctrl_c_stops_a_program_that_waits_for_an_infeed():
    code = """
from tests.jax_plugin.test_host_transfers import primitive, through_feeds
waiting = primitive(through_feeds).lower(jnp.ones(2)).compile()
try:
    press_ctrl_c_soon()
    waiting(jnp.ones(2)).block_until_ready()
except KeyboardInterrupt:
    print(carries_on())
"""
    assert output_of(PRELUDE + code) == "True"


def test_an_argument_of_another_type_is_refused():
    """JAX lowers int1 as a boolean, so its true would be -1."""
    code = """
import numpy as np
try:
    jax.jit(lambda x: x[::-1])(jax.device_put(np.ones(3).astype(jnp.int1.dtype)))
except jax.errors.JaxRuntimeError as error:
    print(error, carries_on())
"""
    assert output_of(PRELUDE + code).endswith("type, shape and layout that the program takes. True")
