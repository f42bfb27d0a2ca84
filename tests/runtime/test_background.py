"""A program that a worker is still compiling looks like any other that is still running."""

import pytest

from tests.helpers import ON_GPU, output_of

pytestmark = pytest.mark.skipif(ON_GPU, reason="only a CPU's programs are compiled so")

PRELUDE = """
import itertools, os, pickle, signal, subprocess, time, jax, jax.numpy as jnp, numpy as np
from jax_kiln.support import machine, teams
machine.usable_cores = lambda: 2
teams.Team._start_helper = lambda team: None  # It would wait for a worker that is held.
from jax_kiln.runtime import background

signal.alarm(100)
x, numbers = jax.device_put(np.arange(4, dtype="f")), itertools.count(2)

def ready_worker():
    background.errands.wait()  # Or a killed worker takes the call, which is then made here.
    while not (answer := background.errands.offer(os.getpid)):
        time.sleep(0.01)
    assert answer.result() != os.getpid()
    return answer.result()

worker = ready_worker()

def new_function():
    n = next(numbers)
    return jax.jit(lambda x: x * n), (np.arange(4) * n).tolist()

def hold_worker(seconds=0.15):
    # Another process lets it go, since this one may be stuck with the GIL.
    background.errands.wait()
    background.habit.waits = 0
    os.kill(worker, signal.SIGSTOP)
    if seconds:
        subprocess.run(f"(sleep {seconds}; kill -CONT {worker}) &", shell=True)
"""
_USUAL = {"JAX_PLATFORMS": "kiln_as_cpu", "KILN_VERIFY": None, "KILN_CACHE": "off"}


def run(code, **environment):
    return output_of(PRELUDE + code, **_USUAL | environment)


def test_calls_return_before_their_programs_are_compiled_and_run_in_order():
    code = """
hold_worker(0)
f, expected = new_function()
results = [f(x), jnp.cumsum(f(x) + 1), f(f(x))]
print(any(each.is_ready() for each in results))
os.kill(worker, signal.SIGCONT)
print([each.tolist() for each in results], f(x).tolist() == expected)
"""
    sums = [[0.0, 2.0, 4.0, 6.0], [1.0, 4.0, 9.0, 16.0], [0.0, 4.0, 8.0, 12.0]]
    assert run(code) == f"False\n{sums} True"


def test_no_way_of_waiting_keeps_the_gil_from_the_thread_that_loads_the_code():
    code = """
import ctypes
from jax.experimental import serialize_executable
other, mesh = jax.devices()[1], jax.make_mesh((4,), ("d",))
pinned = jax.sharding.SingleDeviceSharding(x.device, memory_kind="pinned_host")
def through_a_pointer(y):
    return (ctypes.c_float * 4).from_address(y.block_until_ready().unsafe_buffer_pointer())[:]
def restored(f):
    stored = serialize_executable.serialize(f.lower(x).compile())
    return serialize_executable.deserialize_and_load(*stored, execution_devices=[x.device])(x)
ways = [
    lambda f, y: np.asarray(y), lambda f, y: memoryview(y), lambda f, y: np.from_dlpack(y),
    lambda f, y: [y.unsafe_buffer_pointer(), through_a_pointer(y)][1],
    lambda f, y: jax.dlpack.from_dlpack(y), lambda f, y: jax.device_get(y),
    lambda f, y: pickle.loads(pickle.dumps(y)), lambda f, y: y.copy_to_host_async() or y,
    lambda f, y: jax.device_put(y, other), lambda f, y: jax.device_put(y, pinned),
    lambda f, y: jax.device_put(y, jax.NamedSharding(mesh, jax.P("d"))),
    lambda f, y: jax.device_put(y, donate=True, may_alias=False),
    lambda f, y: jax.jit(lambda y: y + 0, donate_argnums=0)(y),
    lambda f, y: jax.pure_callback(np.asarray, y, y),
    lambda f, y: y.delete() or [f(x) for _ in range(50)][-1],
    lambda f, y: f.lower(x).compile().cost_analysis()["flops"] == 4 and y,
    lambda f, y: f.lower(x).compile().memory_analysis().generated_code_size_in_bytes > 0 and y,
    lambda f, y: "multiply" in f.lower(x).compile().as_text() and y,
    lambda f, y: restored(f),
]
for number, way in enumerate(ways):
    hold_worker()
    f, expected = new_function()
    y = f(x)
    assert not background.errands.are_done() and np.asarray(way(f, y)).tolist() == expected, number
print("done")
"""
    assert run(code) == "done"


def test_a_caller_that_only_waits_gets_to_keep_most_programs_until_it_has_other_work():
    code = """
def is_left_to_the_worker(then):
    background.errands.wait()
    os.kill(worker, signal.SIGSTOP)
    new_function()[0](x)
    is_left = not background.errands.are_done()
    then()
    os.kill(worker, signal.SIGCONT)
    return "w" if is_left else "."
def work():
    start = time.process_time()
    while time.process_time() < start + 0.2:
        pass
background._IDLE_SHARE = 0.1  # Other tests may be taking most of the processor.
print("".join(is_left_to_the_worker(lambda: time.sleep(0.15)) for _ in range(13)))
print("".join(is_left_to_the_worker(work) for _ in range(9)))
"""
    assert run(code).split() == ["wwww.......w.", "......www"]


def test_only_a_short_program_that_is_being_called_and_cannot_be_refused_is_offered(tmp_path):
    code = """
offered = []
background.errands.offer = lambda call: offered.append(1)
def report(work):
    offered.clear()
    try:
        work()
    except Exception as error:
        print(str(error).split(":")[0], end="/")
    print(len(offered))
report(lambda: new_function()[0](x))
report(lambda: new_function()[0].lower(x).compile()(x))
report(lambda: jax.jit(lambda x: x + 1, donate_argnums=0)(jax.device_put(np.ones(1))))
report(lambda: jax.jit(lambda x: sum(jnp.sin(x * n) for n in range(99)))(x))
report(lambda: jax.jit(lambda x: jax.debug.callback(len, x))(x))
report(lambda: jax.jit(jax.ffi.ffi_call("unknown", x))(x))
report(lambda: jax.jit(lambda x: jnp.zeros((1 << 30, 1 << 30)))(x))
jax.config.update("jax_compilation_cache_dir", os.environ["FOLDER"])
jax._src.compilation_cache.reset_cache()
report(lambda: new_function()[0](x))
"""
    assert run(code, FOLDER=str(tmp_path)).split() == [
        *"10000",
        "NOT_FOUND/0",
        "RESOURCE_EXHAUSTED/0",
        "0",
    ]


def test_a_fork_and_an_exit_wait_for_the_code_and_a_killed_worker_costs_only_time():
    code = """
hold_worker(1.5)  # Longer than a fork waits for queued programs.
f, expected = new_function()
y = f(x)
if os.fork() == 0:
    print(y.tolist() == f(x).tolist() == expected, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
hold_worker(0)
f, expected = new_function()
y = f(x)
os.kill(worker, signal.SIGKILL)
print(y.tolist() == expected)
worker = ready_worker()
hold_worker()
new_function()[0](x)
"""
    assert run(code).split() == ["True", "True"]


def test_a_bug_in_the_compiler_fails_each_call_with_its_report():
    code = """
breaking = "from jax_kiln.runtime import compiling; compiling.build = None"
background.errands.offer(__import__("functools").partial(exec, breaking, {})).result()
exec(breaking)
f, _ = new_function()
for _ in range(2):
    try:
        y = f(x)
        y.block_until_ready()
    except Exception as error:
        assert y.shape == (4,)
        print("A bug in kiln" in str(error) and "not callable" in str(error))
"""
    assert run(code).split() == ["True", "True"]


def test_a_worker_makes_the_same_code_and_keeps_it_where_the_program_now_says(tmp_path):
    work = """
os.chdir(os.environ["FOLDER"])
os.environ["KILN_CACHE"] = "store"
a = jax.device_put(np.random.default_rng(0).normal(size=(300, 300)).astype("f"))
for f in (jnp.sort, jax.nn.softmax, jnp.fft.fft, jnp.cumsum, jnp.std, lambda a: a @ a):
    print(hash(tuple(np.asarray(jax.jit(f)(a)).view("u4").ravel().tolist())))
    background.habit.waits = 0
"""
    only_workers = "from jax_kiln.runtime import compiling; compiling.build = None\n"
    first = run(only_workers + work, FOLDER=str(tmp_path))
    kept = set((tmp_path / "store").iterdir())
    assert run(work, FOLDER=str(tmp_path), KILN_VERIFY="1") == first
    assert set((tmp_path / "store").iterdir()) == kept
