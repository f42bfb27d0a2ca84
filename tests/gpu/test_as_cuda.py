"""`kiln_as_cuda`, and handlers that libraries register for CUDA."""

import subprocess
from pathlib import Path

import jax
import pytest

from tests.gpu.emulation import cuda_headers, emulated_output

EVERYDAY = """
import jax, jax.extend, jax.numpy as jnp, jax_kiln, numpy as np
from jax._src import xla_bridge
from jax.experimental import sparse
from numpy.testing import assert_allclose
def refuse(*args, **options):
    raise AssertionError("XLA's CPU client was started")
xla_bridge.xla_client.make_cpu_client = refuse

x = np.float32([[4, 2], [2, 3]])
assert jax.default_backend() == "gpu" and jax.devices() == jax.devices("cuda") == jax.devices("gpu")
assert jax.jit(jnp.negative)(x).device.platform == "gpu"
assert jax.lax.platform_dependent(cuda=lambda: 1, default=lambda: 2) == 1

draw = jax.jit(lambda seed: jax.random.uniform(jax.random.key(seed)))
assert draw(1) == draw(jax.device_put(1, jax.devices("cpu")[0])).item()
exported = jax.export.export(draw)(1)
assert exported.platforms == ("cuda",)
assert jax.export.deserialize(exported.serialize()).call(1) == draw(1)

assert_allclose(jax.jit(jnp.linalg.eigvalsh)(x), np.linalg.eigvalsh(x), rtol=1e-5)
assert_allclose(jax.jit(jnp.linalg.solve)(x, x[0]), [1, 0], atol=1e-6)
assert_allclose(jax.jit(lambda a: sparse.BCOO.fromdense(a, nse=4) @ a[0])(x), x @ x[0])
assert_allclose(jax.jit(lambda a: jax.pure_callback(jnp.sum, a[0, 0], a))(x), 11)
assert jax_kiln.explain(jnp.tanh, jnp.asarray(x)).kernels
started = jax.extend.backend.backends()
print({name: "kiln" in each.platform_version for name, each in started.items()})
"""

HANDLERS = """
import ctypes, sys, jax, jax.numpy as jnp, numpy as np, pytest
ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
sys.modules |= dict.fromkeys(["jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13"])  # If installed.
library = ctypes.CDLL(sys.argv[1])
def register(name, handler, platform, **options):
    capsule = jax.ffi.pycapsule(getattr(library, handler))
    jax.ffi.register_ffi_target(name, capsule, platform, **options)
def call(name, x):
    return jax.jit(lambda x: jax.ffi.ffi_call(name, x)(x + 1) * 2)(x).tolist()

register("early", "swap_halves", "CUDA")
register("both", "swap_halves", "CUDA")
register("both", "copy_on_host", "cpu")
x, on_cpu = np.arange(4), jax.device_put(np.arange(4), jax.devices(sys.argv[2])[0])
register("late", "swap_halves", "gpu")
register("host", "copy_on_host", "cpu")
register("untyped", "swap_halves", "CUDA", api_version=0)
assert call("early", x) == call("late", x) == call("both", x) == [6, 8, 2, 4]
assert call("host", x) == call("both", on_cpu) == [2, 4, 6, 8]

info = ctypes.addressof(ctypes.c_char.in_dll(library, "filler_info"))
addresses = {"type_id": ctypes.c_void_p.in_dll(library, "filler_id").value, "type_info": info}
stages = {"instantiate": library.start, "execute": library.fill}
jax.ffi.register_ffi_type("filler", jax.tree.map(jax.ffi.pycapsule, addresses), "CUDA")
jax.ffi.register_ffi_target("fill", jax.tree.map(jax.ffi.pycapsule, stages), "CUDA")
fill = jax.jit(jax.ffi.ffi_call("fill", np.uint8(0), has_side_effect=True))
assert [int(each) for each in (fill(), fill())] == [1, 2]

for name, argument, complaint in [
    ("unknown", x, "no FFI handler .* 'unknown'.*'CUDA'"),
    ("early", on_cpu, "no FFI handler .* 'early'"),
    ("untyped", x, "only typed FFI calls, and 'untyped'"),
    ("early", jnp.zeros(4, jnp.int4), "under a byte on a GPU, as 'early'"),
]:
    with pytest.raises(jax.errors.JaxRuntimeError, match=complaint):
        call(name, argument)
"""


def test_everyday_jax_works_and_xla_never_starts():
    printed = emulated_output("-c", EVERYDAY, JAX_PLATFORMS="kiln_as_cuda")
    assert printed == "{'cuda': True, 'cpu': True}"


def test_kiln_profile_runs_a_script_on_it(tmp_path):
    script, page = tmp_path / "script.py", tmp_path / "page.html"
    script.write_text("import jax\nprint(jax.jit(jax.numpy.tanh)(0.0).device.platform)")
    command = "import sys; from jax_kiln.command import main; sys.exit(main())"
    printed = emulated_output(
        "-c", command, "profile", "-o", page, script, JAX_PLATFORMS="kiln_as_cuda"
    )
    assert printed.startswith("gpu") and "tanh" in page.read_text()


def test_an_error_says_when_nvidias_plugin_may_have_taken_the_handler():
    code = """
import jax, jaxlib.xla_client, numpy as np
jaxlib.xla_client.register_custom_call_handler("CUDA", print)
try:
    jax.ffi.ffi_call("taken", np.int32(0))()
except jax.errors.JaxRuntimeError as error:
    print(error)
"""
    printed = emulated_output("-c", code, JAX_PLATFORMS="kiln_as_cuda")
    assert "'taken'" in printed and "before importing the library" in printed


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("ffi") / "handlers.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-o", path]
    headers = [f"-I{jax.ffi.include_dir()}", f"-I{cuda_headers()}"]
    subprocess.run(["c++", *flags, *headers, Path(__file__).with_name("handlers.cc")], check=True)
    return path


@pytest.mark.parametrize("platforms, cpu", [("kiln_as_cuda", "cpu"), ("kiln_cuda,kiln", "kiln")])
def test_a_handler_for_cuda_gets_the_gpus_memory_and_stream(library, platforms, cpu):
    emulated_output("-c", HANDLERS, library, cpu, JAX_PLATFORMS=platforms)
