import ctypes.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

from tests.helpers import PLATFORM, output_of, run_python


def model(x):
    return jnp.tanh(x @ x)  # Two tests look for this line's number.


MODEL_LINE = model.__code__.co_firstlineno + 1
X = np.ones((32, 32), np.float32)


def test_installing_kiln_leaves_the_default_backend_alone_and_loads_no_compiler():
    code = (
        "import sys, jax.numpy as j\nprint(j.ones(1).device.platform, "
        "{'llvmlite', 'triton'} & set(sys.modules))"
    )
    assert output_of(code, JAX_PLATFORMS=None) in ("cpu set()", "gpu set()")


def test_the_number_of_devices_is_jaxs_setting():
    code = "import jax\nprint([(d.platform, d.id) for d in jax.devices()][-1])"
    assert output_of(code, JAX_PLATFORMS="kiln", JAX_NUM_CPU_DEVICES="5") == "('kiln', 4)"


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_kiln_cuda_says_what_it_lacks():
    done = run_python("import jax\njax.devices()", JAX_PLATFORMS="kiln_cuda")
    assert done.returncode == 1 and re.search(
        "kiln_cuda needs (NVIDIA's driver|Triton)", done.stderr
    )


def test_the_compiled_program_shows_its_fusions_sources_and_costs():
    compiled = jax.jit(model).lower(X).compile()
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert (
        text.count(" fusion(") == 1 and "jit(model)/tanh" in text and f"line={MODEL_LINE}" in text
    )
    assert compiled.cost_analysis() == {
        "flops": 2 * 32**3,
        "transcendentals": 32**2,
        "bytes accessed": 2 * X.nbytes,
    }
    assert (
        memory.argument_size_in_bytes,
        memory.output_size_in_bytes,
        memory.temp_size_in_bytes,
    ) == (X.nbytes, X.nbytes, 0)


def test_a_dump_has_every_pass_with_its_source_lines_and_the_code(tmp_path):
    jax.jit(model, compiler_options={"kiln_dump": str(tmp_path)})(X)
    (folder,) = tmp_path.iterdir()
    steps = [path.name.partition(".")[2] for path in sorted(folder.iterdir())]
    assert steps[0] == "input.hlo" and "fuse.hlo" in steps and steps[-2:] == ["code.ll", "code.s"]
    assert all(f"line={MODEL_LINE}" in path.read_text() for path in folder.glob("*.hlo"))


def test_what_cannot_be_compiled_is_named_with_the_users_line():
    def unknown(x):
        return jax.ffi.ffi_call("no_such_target", jax.typeof(x))(x)

    line = unknown.__code__.co_firstlineno + 1
    with pytest.raises(
        jax.errors.JaxRuntimeError,
        match=rf"'no_such_target', used by .*test_registration.py:{line}\b",
    ):
        jax.jit(unknown)(X)


def test_a_serialized_executable_runs():
    stored = serialize_executable.serialize(jax.jit(model).lower(X).compile())
    result = serialize_executable.deserialize_and_load(
        *stored, execution_devices=jax.devices()[:1]
    )(X)
    assert result.device.platform == PLATFORM and (np.asarray(result) == 1).all()
