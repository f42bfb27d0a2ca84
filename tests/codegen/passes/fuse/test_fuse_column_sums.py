import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.families.gpu import column_sums
from jax_kiln.codegen.gpu.target import GpuTarget
from tests.gpu.plans import launches, normal, run


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    def chunk(self, length, outputs, is_contiguous):
        return length if is_contiguous else 8

    monkeypatch.setattr(GpuTarget, "reduction_chunk", chunk)
    monkeypatch.setattr(column_sums, "_FEWEST_TASKS", 2)


def layer_norm_gradients(x, scale, bias):
    def loss(x, scale, bias):
        return jnp.tanh(jax.nn.standardize(x) * scale + bias).sum()

    return jax.grad(loss, (0, 1, 2))(x, scale, bias)


@pytest.mark.parametrize("shape", [(16, 70), (2, 16, 64)])
def test_a_norms_gradients_share_a_kernel(shape):
    args = normal(*shape), normal(shape[-1]), normal(shape[-1])[::-1]
    steps = launches(layer_norm_gradients, *args)
    assert sum(shape.size == args[0].size for x in steps for shape in x.shape.leaves()) == 1
    (rows,) = (x for x in steps if x.shape.leaves()[0].size == args[0].size)
    assert len(rows.shape.leaves()) == 3
    expected = jax.jit(layer_norm_gradients)(*jax.device_put(args, jax.devices("kiln")[0]))
    for got, wanted in zip(run(layer_norm_gradients, *args), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


def test_rows_that_need_the_sums_stay_apart():
    def centred(x):
        return jax.nn.softmax(x - x.mean(0))

    x = normal(48, 64)
    assert len(launches(centred, x)) > 1
    np.testing.assert_allclose(run(centred, x)[0], centred(x), rtol=1e-5)


def test_each_layer_of_a_stack_merges_its_own_sums():
    def gradients(x, scales, biases):
        def loss(x, scales, biases):
            for scale, bias in zip(scales, biases, strict=True):
                x = jnp.tanh(jax.nn.standardize(x) * scale + bias)
            return (x * x).sum()

        return jax.grad(loss, (0, 1, 2))(x, scales, biases)

    args = normal(16, 70), list(normal(4, 70)), list(normal(5, 70)[1:])
    steps = [[shape.size for shape in x.shape.leaves()] for x in launches(gradients, *args)]
    assert sum(sizes.count(2 * 70) for sizes in steps if 16 * 70 in sizes) == 2 * 4
    expected = jax.jit(gradients)(*jax.device_put(args, jax.devices("kiln")[0]))
    for got, wanted in zip(run(gradients, *args), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())
