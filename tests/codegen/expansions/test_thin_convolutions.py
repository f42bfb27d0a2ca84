import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.expand.expand_ops import expand_ops
from tests.helpers import compile_and_run, module_of, reference


def integers(dims, dtype="f4"):
    return np.random.default_rng(sum(dims)).integers(-3, 4, dims).astype(dtype)


def is_expanded(module):
    expand_ops(module, cpu_target("avx512"))
    return all(x.opcode != "convolution" for x in module.instructions())


def random_case(rng):
    names = "HWD"[: rng.randint(1, 3)]
    image, kernel, result = (
        "".join(rng.sample(x + names, len(names) + 2)) for x in ("NC", "IO", "NC")
    )
    sizes = {"N": rng.randint(1, 3), "C": 24, "I": 24, "O": rng.randint(2, 3)}
    x = integers([sizes.get(each) or rng.randint(14, 18) for each in image])
    k = integers([sizes.get(each) or rng.randint(2, 3) for each in kernel])
    padding, dilation = zip(
        *(((rng.randint(-1, 3), 2), rng.randint(1, 2)) for _ in names), strict=True
    )

    def convolve(x, k):
        return lax.conv_general_dilated(
            x, k, (1,) * len(names), padding, None, dilation, (image, kernel, result)
        )

    return convolve, x, k


@pytest.mark.parametrize("seed", range(10))
def test_any_layout_padding_and_dilation(seed):
    function, *args = random_case(random.Random(seed))
    expected = reference(module := module_of(function, *args), args)
    assert is_expanded(module)
    np.testing.assert_array_equal(compile_and_run(module, args), expected)


def same(x, k, **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, k, options.pop("by", (1, 1)), "SAME", None, None, numbers, **options
    )


@pytest.mark.parametrize("dtype", ["f4", jnp.bfloat16])
def test_the_gradient_of_an_image(dtype):
    def gradient(y, k):
        return jax.linear_transpose(lambda x: same(x, k), y[..., :3])(y)[0]

    args = [integers((2, 12, 12, 16), dtype), integers((3, 2, 3, 16), dtype)]
    expected = reference(module := module_of(gradient, *args), args)
    assert is_expanded(module)
    np.testing.assert_array_equal(compile_and_run(module, args), expected)


@pytest.mark.parametrize(
    "kernel, options",
    [((2, 2, 16, 12), {}), ((7, 7, 16, 3), {}), ((3, 3, 16, 3), {"by": (2, 2)})],
    ids=["many outputs", "too many products", "strided"],
)
def test_others_stay(kernel, options):
    args = integers((2, 12, 12, 16)), integers(kernel)
    assert not is_expanded(module_of(lambda x, k: same(x, k, **options), *args))
