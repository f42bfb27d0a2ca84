"""Kernels whose sizes are arguments, and which so share their cubins."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.gpu.sizes import Sizes
from jax_kiln.codegen.gpu.statements import translate
from jax_kiln.codegen.host.program import launched_fusions
from jax_kiln.runtime.tuning import autotuning
from jax_kiln.support.options import Options
from tests.gpu.plans import H100, integers, module_for_gpu, normal, run
from tests.helpers import optimized


def layer(x, mix, up, down, xp=jnp):
    def standardised(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    q, k, v = (standardised(x) @ mix).reshape(-1, 3, 2, 32).transpose(1, 2, 0, 3)
    scores = xp.where(xp.tri(len(x), dtype=bool), q @ k.transpose(0, 2, 1) / 8, -xp.inf)
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    x = x + (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(x.shape)
    return x + xp.tanh(standardised(x) @ up) @ down


def arguments(length):
    return normal(length, 64), normal(64, 192) / 8, normal(64, 128) / 8, normal(128, 64) / 8


def templates(function, *args):
    kernels = optimized(module := module_for_gpu(function, *args), H100)
    numbers = map(kernels.number, launched_fusions(module))
    return {translate(kernels.name(n), kernels.programs(n)).template() for n in numbers}


def test_nineteen_more_lengths_need_a_tenth_of_the_compiles():
    first, *others = (templates(layer, *arguments(n)) for n in range(67, 127, 3))
    assert len(set.union(*others) - first) <= sum(map(len, others)) / 10


@pytest.mark.parametrize("length", [67, 70, 100, 127])
def test_each_length_of_a_layer_is_right(length):
    with jax.default_matmul_precision("highest"):
        (got,) = run(layer, *arguments(length))
    np.testing.assert_allclose(got, layer(*arguments(length), np), atol=2e-4)


EXACT = {
    "a map": lambda x: 2 * x + 1,
    "a transpose": lambda x: x.transpose(0, 2, 1) + 1,
    "sums": lambda x: x.sum(1, dtype=x.dtype),
    "lookups": lambda x: x[:, x[0, :, 0] % 50 - 25],
    "a shift": lambda x: x[1:] - x[:-1],
}


@pytest.mark.parametrize("name", EXACT)
def test_sizes_with_one_template_are_each_right(name):
    arrays = [integers(1000, 5, rows, 36) for rows in (301, 315)]
    assert templates(EXACT[name], arrays[0]) == templates(EXACT[name], arrays[1])
    for x in arrays:
        np.testing.assert_array_equal(run(EXACT[name], x)[0], EXACT[name](x))


def test_divisibility_counts_only_along_memory():
    def doubled(*shape):
        return templates(lambda x: x * x[0], normal(*shape))

    assert doubled(301, 1000) == doubled(302, 1004) != doubled(301, 1001)


def test_a_quotient_is_exact_below_two_to_the_31():
    rng = random.Random(0)
    for divisor in (2, 3, 7, 64, 641, 2**30 + 1, 2**31 - 1, *rng.sample(range(2, 2**31), 200)):
        sizes = Sizes()
        assert re.findall(r"s\d", sizes.quotient("axis", "x", divisor)) == ["s0", "s1"]
        factor, shift = sizes.numbers
        last = (2**31 - 1) // divisor * divisor
        for x in 0, divisor - 1, divisor, last - 1, last, 2**31 - 1:
            assert x * (factor % 2**32) >> 32 >> shift == x // divisor


def test_a_tuning_result_serves_its_class(tmp_path, monkeypatch):
    timed = []

    def second_is_fastest(offered, *_):
        timed.extend(offered)
        return [(x, [2, 1, 2, 2][: len(ways)]) for x, ways in offered.items()]

    def choice(rows):
        args = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in [(rows, 4096), (4096, 4096)])
        optimized(module := module_for_gpu(jnp.matmul, *args), H100)
        options = Options(autotune="on", autotune_cache=str(tmp_path))
        (way,) = autotuning.choose_schedules(options, [], launched_fusions(module), H100)
        return way

    monkeypatch.setattr(autotuning, "time_all", second_is_fastest)
    assert choice(4001) and choice(4050) and len(timed) == 1
    assert choice(16001) and len(timed) == 2
