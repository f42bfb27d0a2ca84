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

matmul = functools.partial(jnp.matmul, preferred_element_type=np.int32)


def convolve(x, w):
    names = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(
        x, w, [1], "SAME", dimension_numbers=names, preferred_element_type=np.int32
    )


def extremes(shape, dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(len(shape) + shape[0])
    anything = rng.integers(info.min, info.max, shape, dtype)
    return np.choose(rng.integers(3, size=shape), [anything, info.min, info.max]).astype(dtype)


CASES = {
    "plain": (matmul, (30, 64), (64, 70)),
    "an odd depth in several blocks": (matmul, (20, 901), (901, 33)),
    "transposed, with an epilogue": (lambda a, b: matmul(a.T, b.T) >> 3, (41, 50), (18, 41)),
    "both along the depth": (lambda a, b: matmul(a, b.T), (20, 520), (70, 520)),
    "a slice that is out of line": (lambda a, b: matmul(a[:, 1:-3], b), (20, 68), (64, 70)),
    "one matrix twice": (lambda a: matmul(a, a.T), (40, 64)),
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


def test_quads_mean_the_same_on_any_machine():
    function, *shapes = CASES["both along the depth"]
    args, avx512 = [extremes(shape, "int8") for shape in shapes], cpu_target("avx512")
    target = dataclasses.replace(avx512, features=(*avx512.features, "avx512vnni"))
    got = run_interpreted(module_of(function, *args), args, target)
    np.testing.assert_array_equal(got, reference(module_of(function, *args), args))


@pytest.mark.parametrize(
    "processor, dtype, has_pairs",
    [("avx2", "int8", True), ("avx2", "uint16", False), ("aarch64", "int8", False)],
)
def test_only_factors_that_fit_go_in_pairs(processor, dtype, has_pairs):
    module = module_of(matmul, *[jax.ShapeDtypeStruct((64, 64), dtype)] * 2)
    kernels = optimized(module, cpu_target(processor))
    (fusion,) = (x for x in module.entry.instructions if x.opcode == "fusion")
    assert ("'pairs'" in kernels.text(kernels.number(fusion))) == has_pairs
