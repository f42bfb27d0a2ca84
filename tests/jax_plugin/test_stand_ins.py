"""`kiln_as_cpu`. Each test needs a process of its own, since JAX starts its backends once."""

import ctypes.util
import re

import pytest

from tests.helpers import output_of, run_python

PRELUDE = """
import jax, jax.extend, jax.numpy as jnp, numpy as np
from jax.interpreters import mlir
def backends():
    found = jax.extend.backend.backends().items()
    return {name: "kiln" in each.platform_version for name, each in found}
x = np.float32([[4, 2], [2, 3]])
"""


def as_cpu(code, platforms="kiln_as_cpu", **variables):
    return output_of(PRELUDE + code, JAX_PLATFORMS=platforms, **variables)


def test_kiln_is_the_only_backend_and_all_of_jax_works_on_it():
    code = """
def on_host(a):
    return np.asarray(jnp.sum(a, 0))
assert (jax.jit(lambda a: jax.pure_callback(on_host, a[0], a))(x) == x.sum(0)).all()
assert np.allclose(jnp.linalg.eigvalsh(x), np.linalg.eigvalsh(x))
assert jax.lax.platform_dependent(cpu=lambda: 1, default=lambda: 2) == 1
y = jnp.asarray(x) * 2
for view in np.asarray(memoryview(y)), np.from_dlpack(y):
    assert view.ctypes.data == y.unsafe_buffer_pointer()
line = np.arange(9, dtype="f4")
copies = [jnp.from_dlpack(line[1:]), jnp.from_dlpack(line[:8].reshape(2, 4).T, copy=True)]
line[:] = 0
assert [each.sum() for each in copies] == [36, 28] and copies[1][1, 1] == 5
assert jax.config.jax_platforms == "kiln_as_cpu"

scale = jax.extend.core.Primitive("scale")
scale.def_abstract_eval(lambda a: a)
mlir.register_lowering(scale, mlir.lower_fun(lambda a: a * 2, False))
mlir.register_lowering(scale, mlir.lower_fun(lambda a: a * 3, False), platform="cpu")
assert (jax.jit(scale.bind)(x) == 3 * x).all()

import jax_kiln
assert jax_kiln.explain(jnp.tanh, y).kernels
print(jax.default_backend(), len(jax.devices("cpu")), backends())
"""
    assert as_cpu(code) == "cpu 4 {'cpu': True}"


@pytest.mark.parametrize(
    ("variable", "setting", "expected"),
    [
        ("kiln_as_cpu", "cpu", {"cpu": True}),
        ("kiln_as_cpu", "kiln_as_cpu,cpu", {"cpu": True}),
        ("kiln_as_cpu", "", {"cpu": True}),
        (None, "kiln_as_cpu", {"cpu": True}),
        ("kiln", "kiln", {"kiln": True, "cpu": False}),
    ],
)
def test_the_variable_or_the_setting_selects_it(variable, setting, expected):
    code = f"jax.config.update('jax_platforms', {setting!r})\nprint(backends())"
    assert as_cpu(code, variable) == str(expected)


def test_only_an_export_gets_the_rules_that_work_around_xla(tmp_path):
    exporting = f"""
draw = jax.jit(lambda seed: jax.random.uniform(jax.random.key(seed)))
exported = jax.export.export(draw)(1)
open({str(tmp_path / "draw")!r}, "wb").write(exported.serialize())
print(exported.platforms, "while" in exported.mlir_module(), "while" in draw.lower(1).as_text())
print(draw(1))
"""
    calling = (
        f"print(jax.export.deserialize(open({str(tmp_path / 'draw')!r}, 'rb').read()).call(1))"
    )
    facts, drawn = as_cpu(exporting).splitlines()
    assert facts == "('cpu',) True False" and as_cpu(calling, "cpu") == drawn


def test_an_export_for_several_platforms_holds_its_callee_once():
    code = """
inner = jax.export.export(jax.jit(jnp.floor), platforms=("cpu", "tpu", "cuda"))(x)
outer = jax.export.export(jax.jit(inner.call), platforms=("cpu", "cuda"))(x)
print(outer.mlir_module().count("stablehlo.floor"), (outer.call(x / 3) == x // 3).all())
"""
    assert as_cpu(code) == "1 True"


def test_kiln_info_says_who_cpu_is():
    printed = as_cpu("from jax_kiln import command\ncommand.main(['info'])")
    assert re.search(r"platform: +cpu, which is kiln \S+ as cpu", printed)


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_without_a_gpu_kiln_as_cuda_says_so_and_does_not_fall_back():
    done = run_python("import jax\njax.devices()", JAX_PLATFORMS="kiln_as_cuda")
    assert done.returncode == 1 and "kiln_cuda needs" in done.stderr


@pytest.mark.parametrize("platforms, count", [("kiln_as_cpu", 1), ("kiln", 1), ("cpu", 0)])
def test_a_pass_for_xla_is_not_dropped_in_silence(platforms, count):
    code = """
import warnings, jax.extend.xla
jax.devices()
with warnings.catch_warnings(record=True) as caught:
    jax.extend.xla.register_hlo_module_transformation(print, name="mine", platforms="cpu")
print(sum("'mine' is for XLA's compiler" in str(each.message) for each in caught))
"""
    assert as_cpu(code, platforms) == str(count)


def test_a_program_that_mocks_the_backends_gets_its_mocks():
    code = """
from unittest import mock
from jax._src import xla_bridge
jax.devices()
with mock.patch.multiple(xla_bridge, _backend_factories={}, _backends={}):
    xla_bridge.register_backend_factory("cpu", lambda: mock.Mock(platform_version="a mock"))
    print(xla_bridge._init_backend("cpu").platform_version)
"""
    assert as_cpu(code) == "a mock"
