"""Tiled products: their splits, the order of their tiles, and tensor maps."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cost import tensor_tiles
from jax_kiln.codegen.cost.model import work_seconds
from jax_kiln.codegen.expansions import factors
from jax_kiln.codegen.families.gpu import tensor_product
from jax_kiln.hlo.dtypes import BF16
from jax_kiln.hlo.ops.contraction import MatrixSizes
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.fuzzing.interpreted import run_interpreted
from tests.gpu.plans import H100, integers, launches, module_for_gpu, run
from tests.helpers import ON_GPU, reference

TWO_MULTIPROCESSORS = dataclasses.replace(H100, multiprocessors=2)


def small(*shape, dtype=jnp.bfloat16):
    """Their products and sums are exact in every type."""
    return (integers(5, *shape) - 2).astype(dtype)


def widely(a, b):
    return jnp.matmul(a, b, preferred_element_type=np.int32 if a.dtype == np.int8 else np.float32)


MAPPED = {
    "both along the depth": (lambda a, b: widely(a, b.T), small(256, 128), small(512, 128)),
    "neither": (lambda a, b: widely(a.T, b), small(128, 384), small(128, 256)),
    "every side hangs over": (widely, small(300, 72), small(72, 264)),
    "a batch": (widely, small(3, 128, 64), small(3, 64, 256)),
    "slices": (lambda a, b: widely(a[8:136, 64:], b[:64]), small(200, 128), small(96, 256)),
    "tf32": (lambda a, b: a @ b.T, small(128, 64, dtype="f"), small(128, 64, dtype="f")),
    "int8": (lambda a, b: widely(a, b.T), *[small(128, 256, dtype=np.int8)] * 2),
    "fp8": (lambda a, b: widely(a, b.T), *[small(128, 256, dtype=jnp.float8_e4m3fn)] * 2),
}
UNMAPPED = {
    "odd rows": (widely, small(128, 70), small(70, 128)),
    "a slice that starts within a word": (
        lambda a, b: widely(a[:, 4:68], b),
        small(128, 128),
        small(64, 128),
    ),
    "a batch whose depth hangs over": (widely, small(2, 128, 72), small(2, 72, 128)),
    "padding": (
        lambda a, b: widely(jnp.pad(a, ((8, 0), (0, 0))), b),
        small(120, 64),
        small(64, 128),
    ),
}


@pytest.mark.parametrize("name", MAPPED | UNMAPPED)
def test_factors_that_are_windows_come_through_tensor_maps(name, monkeypatch):
    monkeypatch.setattr(tensor_product, "_SHORTEST_MAPPED_SECONDS", 0)
    function, *args = (MAPPED | UNMAPPED)[name]
    module = module_for_gpu(function, *args)
    (expected,) = reference(module, args)
    binary = build(module, TWO_MULTIPROCESSORS, Options(verify=True)).binary
    assert any(x.tensor_maps for x in binary.proto.gpu_kernels) == (name in MAPPED)
    if ON_GPU:
        (got,) = direct.run(binary, args)
    else:
        (got,) = run_interpreted(module_for_gpu(function, *args), args, TWO_MULTIPROCESSORS)
    np.testing.assert_array_equal(got, expected)


def test_a_last_band_of_tiles_may_be_lower_than_the_others(monkeypatch):
    monkeypatch.setattr(tensor_product, "_ROWS_OF_TILES_TOGETHER", 4)
    a, b = small(7 * 64 - 5, 32), small(32, 96)
    np.testing.assert_array_equal(run(widely, a, b)[0], a.astype("f") @ b.astype("f"))


@pytest.mark.parametrize("m, n, k", [(768, 768, 131072), (512, 1024, 65536), (16, 2048, 8192)])
def test_a_split_depth_fills_its_waves(m, n, k):
    f = tensor_tiles.Factors.of(MatrixSizes(1, m, n, k), BF16, "default")
    parts = -(-k // tensor_tiles.best_chunk(H100, f))
    split = f._replace(sizes=f.sizes._replace(batch=parts, k=k // parts))
    tasks = split.tasks(next(iter(tensor_tiles.ranked_tiles(H100, split))))
    assert parts > 1 and -tasks % H100.multiprocessors <= 0.1 * tasks


def test_highest_precision_is_priced_as_plain_multiply_adds():
    def seconds(precision):
        x = np.zeros((512, 512), "f")
        module = module_for_gpu(lambda x: jnp.matmul(x, x, precision=precision), x)
        return work_seconds(H100, next(x for x in module.instructions() if x.opcode == "dot"))

    assert 5 < seconds("highest") / seconds("default") < 15


def test_a_convolution_gets_its_channels_last(monkeypatch):
    monkeypatch.setattr(factors, "_FEWEST_TERMS", 0)
    x, kernel = small(2, 16, 6, 5), small(24, 16, 3, 3)

    def convolve(x, kernel):
        return lax.conv(x, kernel, (1, 1), "SAME", preferred_element_type=np.float32)

    *_, product = launches(convolve, x, kernel)
    assert [each.dims[-1] for each in product.operands] == [16, 16]
    (expected,) = reference(module_for_gpu(convolve, x, kernel), [x, kernel])
    np.testing.assert_array_equal(run(convolve, x, kernel)[0], expected)
