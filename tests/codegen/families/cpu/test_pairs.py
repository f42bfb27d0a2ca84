import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_and_run, module_of, optimized, reference


def matmul(a, b, wide=np.int32):
    return jnp.matmul(a, b, preferred_element_type=wide)


def convolve(x, w, wide=np.int32):
    names = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(
        x, w, [1], "SAME", dimension_numbers=names, preferred_element_type=wide
    )


def extremes(shape, dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(len(shape) + shape[0])
    anything = rng.integers(info.min, info.max, shape, dtype)
    return np.choose(rng.integers(3, size=shape), [anything, info.min, info.max]).astype(dtype)


CASES = {
    "plain": (matmul, (30, 64), (64, 70)),
    "an odd depth in several blocks": (matmul, (20, 901), (901, 33)),
    "transposed, with an epilogue": (
        lambda a, b, **k: matmul(a.T, b.T, **k) * 2,
        (41, 50),
        (18, 41),
    ),
    "both along the depth": (lambda a, b, **k: matmul(a, b.T, **k), (20, 520), (70, 520)),
    "a slice that is out of line": (
        lambda a, b, **k: matmul(a[:, 1:-3], b, **k),
        (20, 68),
        (64, 70),
    ),
    "one matrix twice": (lambda a, **k: matmul(a, a.T, **k), (40, 64)),
    "a factor that is also added": (lambda a, b, **k: matmul(a, b, **k) + a, (21, 36), (36, 36)),
    "a convolution": (convolve, (2, 30, 5), (3, 5, 24)),
}


@pytest.mark.parametrize("run", [compile_and_run, run_interpreted])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("case", CASES)
def test_products_of_small_integers_are_exact(case, dtype, run):
    function, *shapes = CASES[case]
    args = [extremes(shape, dtype) for shape in shapes]
    got, want = (each(module_of(function, *args), args) for each in (run, reference))
    np.testing.assert_array_equal(got, want)


def having(feature, processor="x86-64-v4"):
    avx512 = cpu_target("avx512")
    return dataclasses.replace(avx512, processor=processor, features=(*avx512.features, feature))


def loops_of(module, target):
    kernels = optimized(module, target)
    (fusion,) = (x for x in module.entry.instructions if x.opcode == "fusion")
    return kernels.text(kernels.number(fusion))


def test_quads_mean_the_same_on_any_machine():
    function, *shapes = CASES["both along the depth"]
    args = [extremes(shape, "int8") for shape in shapes]
    got = run_interpreted(module_of(function, *args), args, having("avx512vnni"))
    np.testing.assert_array_equal(got, reference(module_of(function, *args), args))


@pytest.mark.parametrize(
    "run",
    [compile_and_run, functools.partial(run_interpreted, target=having("avx512bf16", "znver4"))],
)
@pytest.mark.parametrize("case", CASES)
def test_bf16_products_that_f32_holds_are_exact(case, run):
    function, *shapes = CASES[case]
    function = functools.partial(function, wide=np.float32)
    args = [extremes(shape, "int8").astype(jnp.bfloat16) for shape in shapes]
    args[0].flat[7], args[-1].flat[-1] = np.nan, np.inf
    got, want = (each(module_of(function, *args), args) for each in (run, reference))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "processor, other, has_pairs",
    [("znver4", "bfloat16", True), ("znver4", "float32", False), ("cooperlake", "bfloat16", False)],
)
def test_bf16_goes_in_pairs_only_where_that_is_exact_and_pays(processor, other, has_pairs):
    module = module_of(
        jnp.matmul, *[jax.ShapeDtypeStruct((64, 64), x) for x in ("bfloat16", other)]
    )
    assert ("'bf16_pairs'" in loops_of(module, having("avx512bf16", processor))) == has_pairs


@pytest.mark.parametrize(
    "processor, dtype, has_pairs",
    [("avx2", "int8", True), ("avx2", "uint16", False), ("aarch64", "int8", False)],
)
def test_only_factors_that_fit_go_in_pairs(processor, dtype, has_pairs):
    module = module_of(matmul, *[jax.ShapeDtypeStruct((64, 64), dtype)] * 2)
    assert ("'pairs'" in loops_of(module, cpu_target(processor))) == has_pairs
