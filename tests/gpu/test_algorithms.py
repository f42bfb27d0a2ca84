"""Sorts, scatters, scans, FFTs and products, in the forms that only a GPU gives them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.expansions import factors, radix_sorts, scatters
from jax_kiln.codegen.passes.expand.expand_ops import expand_ops
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from tests.gpu.plans import H100, integers, launches, module_for_gpu, normal, opcodes_in, run
from tests.helpers import ON_GPU, reference


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(radix_sorts, "BLOCK", 128)
    monkeypatch.setattr(scatters, "_CHUNK_OF_ROWS", 8)
    monkeypatch.setattr(scatters, "_CHUNK_OF_NUMBERS", 16)
    monkeypatch.setattr(factors, "_LONGEST_SHORT_SIDE", 32)
    monkeypatch.setattr(factors, "_FEWEST_TERMS", 32**3)


def check(function, args, expected, opcode, atol=0.0):
    """The kernels, and the reference meaning of what the program is expanded into."""
    assert opcode in opcodes_in(launches(function, *args))
    inline_calls(module := module_for_gpu(function, *args))
    expand_ops(module, H100)
    for (got,) in (run(function, *args), reference(module, args)):
        np.testing.assert_allclose(got.astype(expected.dtype), expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
    "shape, axis, dtype, opcode",
    [
        ((3, 77), 1, np.float32, "argsort"),
        ((50, 5), 0, np.int8, "argsort"),
        ((2, 300), 1, np.float32, "radix-pass"),
        ((257, 2), 0, np.int16, "radix-pass"),
    ],
)
def test_sorts_are_stable(shape, axis, dtype, opcode):
    x = (normal(*shape) * 20).round().astype(dtype)
    x.flat[::7] = np.inf if dtype is np.float32 else np.iinfo(dtype).max
    check(lambda x: jnp.argsort(x, axis), [x], np.argsort(x, axis, stable=True), opcode)


@pytest.mark.parametrize("name", ["add", "min", "max"])
def test_colliding_integers_need_no_sort(name):
    x, places, updates = integers(99, 20, 3), integers(23, 500), integers(200, 500, 3) - 50
    expected, fits = x.copy(), places < 20
    getattr(np, name + "imum" * (name != "add")).at(expected, places[fits], updates[fits])

    def scatter(x, places, updates):
        return getattr(x.at[places], name)(updates)

    assert len(launches(scatter, x, places, updates)) == 2
    check(scatter, [x, places, updates], expected, "scatter")


def test_a_histogram_of_floats_is_counted_in_integers():
    def counts(x):
        return jnp.histogram(x, 8, (-2, 2))[0]

    x = normal(500)
    assert "fold-runs" not in opcodes_in(launches(counts, x))
    np.testing.assert_array_equal(run(counts, x)[0], np.histogram(x, 8, (-2, 2))[0])


def test_every_update_counts_though_all_are_alike():
    def scatter(x):
        return x.at[jnp.zeros(300, int)].add(1)

    np.testing.assert_array_equal(run(scatter, np.int32([5, 6]))[0], [305, 6])


@pytest.mark.parametrize("shape, axis", [((9,), 0), ((9, 5), 0), ((3, 9), 1)])
@pytest.mark.parametrize("count", [128, 100])
def test_runs_are_folded_across_chunks(shape, axis, count):
    x, places = integers(9, *shape, dtype=np.float32), integers(16, count) ** 2 // 20
    index = (slice(None),) * axis
    updates = integers(9, *x[*index, places % 9].shape, dtype=np.float32)
    expected, fits = x.copy(), places < 9
    np.add.at(expected, (*index, places[fits]), updates[*index, fits])
    check(lambda x, at, y: x.at[*index, at].add(y), [x, places, updates], expected, "fold-runs")


def test_the_gradient_of_picking_labels_stores_no_zeros():
    def gradient(x, labels):
        return 2 * jax.grad(lambda x: (jnp.take_along_axis(x, labels, 2) ** 2).sum())(x)

    x, labels = normal(2, 3, 10), integers(10, 2, 3, 1)
    assert "scatter" not in opcodes_in(launches(gradient, x, labels))
    check(gradient, [x, labels], np.where(np.arange(10) == labels, 4 * x, 0), "select")


@pytest.mark.parametrize("shape", [(9000,), (600, 3)])
def test_a_long_scan_stores_its_result_once(shape):
    x = integers(9, *shape)
    assert sum(x.shape.nbytes for x in launches(lax.cumsum, x)) < 1.1 * x.nbytes
    np.testing.assert_array_equal(run(lax.cumsum, x)[0], x.cumsum(0))


@pytest.mark.parametrize("shape", [(16,), (3, 128), (32, 64)])
def test_an_ffts_stages_share_a_kernel(shape):
    z = normal(*shape, 2).view(np.complex64)[..., 0]
    check(jnp.fft.fftn, [z], np.fft.fftn(z), "fft-rows", atol=1e-4)


@pytest.mark.parametrize(
    "dtype, result",
    [(jnp.bfloat16, np.float32), (jnp.float8_e4m3fn, np.float32), (np.int8, np.int8)],
)
def test_factors_are_stored_aligned(dtype, result):
    def product(x, y):
        return jnp.matmul(x, y, preferred_element_type=result)

    x, y = integers(9, 2, 35, 41) - 4, integers(9, 2, 41, 37) - 4
    check(product, [x.astype(dtype), y.astype(dtype)], (x @ y).astype(result), "pad")


def test_a_last_group_of_tiles_may_be_short():
    x, y = integers(3, 11 * 64 - 5, 16, dtype=jnp.bfloat16), integers(3, 16, 40, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(run(jnp.matmul, x, y)[0], x.astype(int) @ y.astype(int))


def test_a_deep_product_is_split_unevenly():
    x, y = integers(3, 8, 1100, dtype=np.float32), integers(3, 1100, 16, dtype=np.float32)
    assert len(launches(jnp.matmul, x, y)) == 2
    np.testing.assert_array_equal(run(jnp.matmul, x, y)[0], x @ y)


def test_a_kernels_gradient_is_split_over_the_batch():
    def gradient(x, kernel):
        return jax.grad(lambda kernel: (lax.conv(x, kernel, (1,), "SAME") * x).sum())(kernel)

    x, kernel = integers(3, 6, 8, 1000, dtype=np.float32), normal(8, 8, 3)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, 2)
    inside = [y for step in launches(gradient, x, kernel) for y in step.called[0].instructions]
    assert [y["feature_groups"] for y in inside if y.opcode == "convolution"] == [6]
    np.testing.assert_array_equal(
        run(gradient, x, kernel)[0], np.einsum("bot,bitk->oik", x, windows)
    )


@pytest.mark.parametrize(
    "size, stride, padding", [(3, 2, "SAME"), (2, 2, "VALID"), (3, 1, "SAME"), (2, 3, "VALID")]
)
def test_the_gradient_of_pooling_needs_no_scatter(size, stride, padding):
    def pooled(x):
        windows = (1, size, size, 1), (1, stride, stride, 1)
        return (lax.reduce_window(x, -np.inf, lax.max, *windows, padding) ** 2).sum()

    x = integers(9, 2, 7, 8, 3, dtype=np.float32)
    assert not {"scatter", "fold-runs"} & set(opcodes_in(launches(jax.grad(pooled), x)))
    expected = reference(module_for_gpu(jax.grad(pooled), x), [x])
    np.testing.assert_array_equal(run(jax.grad(pooled), x), expected)


def test_a_residual_sum_is_stored_and_not_added_up_again_by_each_layer():
    def layers(x, weights):
        for w in weights:
            x += (x * lax.rsqrt((x * x).sum(-1, keepdims=True))) @ w
        return x

    weights = [jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)] * 8
    steps = launches(layers, jax.ShapeDtypeStruct((8, 2048), jnp.bfloat16), weights)
    assert max(len(x.operands) for x in steps) <= 4


@pytest.mark.skipif(not ON_GPU, reason="test_emulated.py runs this on a GPU")
def test_libdevice_keeps_subnormals():
    x = np.float32([-1e-40, 1e-40])
    floors, ceilings, logarithms = run(lambda x: (jnp.floor(x), jnp.ceil(x), jnp.log(abs(x))), x)
    assert (floors.tolist(), ceilings.tolist()) == ([-1, 0], [0, 1])
    np.testing.assert_allclose(logarithms, np.log(1e-40), rtol=1e-6)
