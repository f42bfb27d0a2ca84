"""Handlers compiled against jaxlib's own headers."""

import ctypes
import gc
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ffi import pycapsule
from numpy.testing import assert_array_equal

from jax_kiln.support.options import Options
from tests.helpers import PLATFORM


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("ffi") / "handlers.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}", "-o", path]
    subprocess.run(["c++", *flags, Path(__file__).with_name("handlers.cc")], check=True)
    jax.devices()
    return ctypes.CDLL(path)


def call_of(library, name, result, platform=PLATFORM):
    target = f"{name}_{platform}"
    jax.ffi.register_ffi_target(target, pycapsule(getattr(library, name)), platform)
    return jax.ffi.ffi_call(target, result)


@pytest.mark.parametrize("platform", [PLATFORM, "cpu"])
def test_a_handler_gets_attributes_and_scratch_and_can_fail(library, platform):
    x = np.float32([1, 2])
    scale = call_of(library, "scale", x, platform)
    attributes = {"note": 'a "bad" %s', "offsets": np.int32([10, 20])}
    assert_array_equal(scale(x, by=np.float32(3), **attributes), [13, 26])
    with pytest.raises(jax.errors.JaxRuntimeError, match='INVALID_ARGUMENT: a "bad" %s'):
        scale(x, by=np.float32(-1), **attributes).block_until_ready()


def test_a_handlers_tasks_run_side_by_side(library):
    meet = call_of(library, "meet", jax.ShapeDtypeStruct((), np.int32))
    assert meet() == Options.read().threads


@pytest.mark.parametrize(
    "dtype, values, packed",
    [
        ("int4", [1, -2, 7, -8, 3], [0xE1, 0x87, 0x03]),
        ("uint2", [1, 2, 3, 0, 2], [0b00111001, 0b10]),
        ("float4_e2m1fn", [0.5, -6], [0xF1]),
    ],
)
def test_arrays_of_under_a_byte_are_packed_for_a_handler(library, dtype, values, packed):
    values, packed = jnp.asarray(np.array(values).astype(dtype)), np.uint8(packed)
    for x, expected in ((values, packed), (packed, values)):
        before = np.array(x)
        got = call_of(library, "copy_bytes", expected)(x, count=np.int32(len(packed)))
        assert_array_equal(got, expected)
        assert_array_equal(x, before)


@pytest.mark.parametrize("platform", [PLATFORM, "cpu"])
def test_each_call_has_a_state_that_lasts_as_long_as_its_program(library, platform):
    number = ctypes.c_void_p.in_dll(library, "counter_id").value
    info = ctypes.addressof(ctypes.c_char.in_dll(library, "counter_info"))
    ctypes.c_int64.from_address(number).value = 0
    capsules = {"type_id": pycapsule(number), "type_info": pycapsule(info)}
    jax.ffi.register_ffi_type(f"counter_{platform}", capsules, platform)
    stages = {"instantiate": library.start, "prepare": library.prepare, "execute": library.count}
    stages = {stage: pycapsule(handler) for stage, handler in stages.items()}
    jax.ffi.register_ffi_target(f"count_{platform}", stages, platform)
    count = jax.ffi.ffi_call(f"count_{platform}", np.int32(0), has_side_effect=True)

    both = jax.jit(lambda: jnp.stack([count(first=np.int32(n)) for n in (5, 50)]))
    assert [both().tolist() for _ in range(3)] == [[5, 50], [6, 51], [7, 52]]
    with pytest.raises(jax.errors.JaxRuntimeError, match="a negative start"):
        count(first=np.int32(-1))
    alive = ctypes.c_int.in_dll(library, "counters")
    assert alive.value == 2
    del both
    jax.clear_caches()
    gc.collect()
    jnp.ones(1).block_until_ready()  # A device lets go of a program after it has given the results.
    assert alive.value == 0


def test_the_table_is_as_new_and_as_long_as_jaxlibs_header(library):
    ours, theirs = call_of(library, "versions", np.zeros((2, 2), np.int32))()
    assert (ours >= theirs).all()


def test_a_handler_learns_its_partition(library):
    if not hasattr(library, "locate"):
        pytest.skip("this jaxlib's header lacks it")
    locate = call_of(library, "locate", np.zeros(1, np.int32))
    mesh = jax.sharding.Mesh(jax.devices()[::-1], "i")
    each = jax.shard_map(locate, mesh=mesh, in_specs=(), out_specs=jax.P("i"), check_vma=False)
    assert jax.jit(each)().tolist() == [40, 41, 42, 43]
