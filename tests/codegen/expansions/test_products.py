import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from tests.helpers import check_against_reference, module_of, optimized

LONG, DEPTH = 3001, 400


def integers(shape, dtype):
    return np.random.default_rng(len(shape)).integers(-8, 9, shape).astype(dtype)


def dots_by_kernel(function, *args):
    optimized(module := module_of(function, *args), cpu_target("avx2"))
    kernels = (x.called[0] for x in module.entry.instructions if x.opcode == "fusion")
    return [n for each in kernels if (n := sum(x.opcode == "dot" for x in each.instructions))]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "spelling, shapes",
    [
        ("mk,nk->mn", [(3, DEPTH), (LONG, DEPTH)]),
        ("nk,km->nm", [(LONG, DEPTH), (DEPTH, 2)]),
        ("akb,cdk->abcd", [(2, DEPTH, 3), (7, 500, DEPTH)]),
    ],
)
def test_a_few_rows_share_one_pass_over_a_large_matrix(spelling, shapes, dtype):
    def function(x, y):
        return jnp.einsum(spelling, x, y, preferred_element_type=np.float32)

    args = [integers(shape, dtype) for shape in shapes]
    want = np.einsum(spelling, *(x.astype(np.float32) for x in args))
    np.testing.assert_array_equal(jax.jit(function)(*args), want)
    assert dots_by_kernel(function, *args) == [min(x.size for x in args) // DEPTH]


@pytest.mark.parametrize("rows, spelling", [(7, "mk,nk->mn"), (3, "mk,kn->mn")])
def test_more_rows_and_a_matrix_that_lies_across_stay_one_product(rows, spelling):
    args = integers((rows, 1200), "f"), integers((1200, 1200), "f")
    assert dots_by_kernel(lambda x, y: jnp.einsum(spelling, x, y), *args) == [1]


def test_a_row_times_a_huge_matrix_of_awkward_width():
    x, w = integers((1, 1030), "f"), integers((1030, 4099), "f")
    np.testing.assert_array_equal(jax.jit(jnp.matmul)(x, w), x @ w)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_an_image_with_few_features_is_packed_from_whole_rows_without_masks(padding):
    def stem(x, kernel):
        x = jax.lax.optimization_barrier(x - 1)
        names = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (2, 2), padding, dimension_numbers=names)

    rng = np.random.default_rng(0)
    args = [rng.integers(-4, 5, x).astype(np.float32) for x in ((2, 33, 30, 3), (7, 7, 3, 32))]
    optimized(module := module_of(stem, *args), cpu_target())
    (conv,) = (x for x in module.instructions() if x.opcode == "convolution")
    assert not conv.operands[0].shape.layout and not any(x.padding_low for x in conv["window"])
    check_against_reference(module_of(stem, *args), args)
