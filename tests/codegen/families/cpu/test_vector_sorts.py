import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import check_against_reference, compile_module, lowered_for_cpu, parse

LENGTHS = 9, 15, 16, 17, 33, 64, 65, 128, 129, 130, 257, 1000, 4099


def patterns(length, dtype):
    """Rows that are random, and rows that make poor pivots or many ties."""
    random, info = np.random.default_rng(length), np.iinfo(dtype)
    ramp = np.arange(length)
    rows = [
        random.integers(info.min, info.max, length, dtype, endpoint=True),
        random.choice(np.array([info.min, info.max], dtype), length),
        np.full(length, info.max, dtype),
        np.zeros(length),
        random.integers(0, 3, length),
        ramp,
        ramp[::-1],
        np.minimum(ramp, ramp[::-1]),
        np.where(ramp % max(length // 9, 1), ramp + 9, 0),
        np.left_shift(1, random.integers(0, info.bits - 1, length)),
    ]
    return np.stack([each.astype(dtype) for each in rows])


def compiled(function, x, lanes, threads=2):
    """Runs it with so many lanes. LLVM maps them onto this machine's."""
    module, target = lowered_for_cpu(function, x), cpu_target()
    target = dataclasses.replace(target, lanes=lanes, threads=threads)
    (result,) = direct.run(compile_module(module, target, Options(verify=True)), [x])
    return result, {each.opcode for each in module.instructions()}


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype, lanes", [(np.uint32, 8), (np.int32, 16), (np.int64, 16)])
def test_integers_are_sorted_without_an_order(length, dtype, lanes):
    result, opcodes = compiled(jnp.sort, x := patterns(length, dtype), lanes)
    np.testing.assert_array_equal(result, np.sort(x))
    assert "sort-keys" in opcodes and not opcodes & {"argsort", "conditional"}


@pytest.mark.parametrize("length", LENGTHS)
def test_an_argsort_in_vectors_is_stable(length):
    result, _ = compiled(jnp.argsort, x := patterns(length, np.int32), 16)
    np.testing.assert_array_equal(result, np.argsort(x, stable=True))


@pytest.mark.parametrize("special", [None, -0.0, np.nan, -np.nan, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_that_share_a_key_keep_their_order(special, dtype):
    x = np.random.default_rng(0).normal(size=(300, 250)).round(1).astype(dtype) + 0
    if special is not None:
        x[::7, ::3], x[::5, 1::9] = special, np.nan
    result, opcodes = compiled(lambda x: jnp.sort(x, axis=0), x, 16)
    expected = np.take_along_axis(x, np.argsort(x, axis=0, stable=True), 0)
    assert result.tobytes() == expected.tobytes() and "sort-keys" in opcodes


@pytest.mark.parametrize("direction", ["LT", "GT"])
def test_floats_in_total_order_need_no_test(direction):
    less = f"""less {{
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT r = pred[] compare(a, b), direction={direction}, type=TOTALORDER
    }}"""
    entry = (
        "x = f32[5,200] parameter(0)\nROOT s = f32[5,200] sort(x), dimensions={1}, to_apply=less"
    )
    check_against_reference(parse(entry, less))


def test_the_interpreter_sorts_keys_in_place():
    x = patterns(40, np.int32)
    (result,) = run_interpreted(lowered_for_cpu(jnp.sort, x), [x], cpu_target("avx512"))
    np.testing.assert_array_equal(result, np.sort(x))


def test_many_threads_share_one_long_row_instead():
    x = patterns(1 << 17, np.int32)[0]
    result, opcodes = compiled(jnp.sort, x, 16, threads=16)
    np.testing.assert_array_equal(result, np.sort(x))
    assert "merge-pairs" in opcodes


@pytest.mark.parametrize("is_descending", [False, True])
@pytest.mark.parametrize("shape, axis", [((70, 2), 1), ((9, 5, 9), 1), ((8, 100), 0)])
def test_many_short_rows_are_ranked_by_counting(shape, axis, is_descending):
    x = np.random.default_rng(0).choice(np.float32([-1, -0.0, 0, 2, np.inf, np.nan]), shape)
    module = lowered_for_cpu(lambda x: jnp.argsort(x, axis, descending=is_descending), x)
    (order,) = run_interpreted(module, [x], cpu_target("avx2"))
    keys = np.nan_to_num(x, nan=4, posinf=3) * (-1 if is_descending else 1)
    np.testing.assert_array_equal(order, np.argsort(keys, axis, kind="stable"))
    assert "argsort" not in {each.opcode for each in module.instructions()}
