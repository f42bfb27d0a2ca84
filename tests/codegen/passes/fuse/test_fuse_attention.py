import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.codegen.passes.fuse.fuse_attention import fuse_attention
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.simplify.simplify import simplify
from jax_kiln.hlo.formats.reading import read_module
from tests.helpers import apply_pass, module_of, opcodes, optimized

GPU = gpu_target("sm_90")


def plain(q, k, v):
    return jax.nn.softmax(q @ k.T / 4) @ v


def products_left(function, target):
    x = jax.ShapeDtypeStruct((64, 16), "f")
    module = read_module(jax.jit(function).lower(x, x, x).as_text().encode(), "mlir")
    inline_calls(module)
    simplify(module)
    changed = apply_pass(functools.partial(fuse_attention, target=target), module, rtol=1e-5)
    assert changed == ("fusion" in opcodes(module.entry))
    return opcodes(module.entry).count("dot")


def test_both_products_go_into_one_kernel():
    assert products_left(plain, GPU) == 0


@pytest.mark.parametrize("cache_bytes, products", [(1 << 13, 0), (1 << 20, 2)])
def test_a_cpu_stores_scores_that_fit_in_its_cache(cache_bytes, products):
    target = dataclasses.replace(cpu_target("avx2"), cached_bytes=cache_bytes)
    assert products_left(plain, target) == products


ALIKE = {
    "the softmax is down the columns": lambda q, k, v: jax.nn.softmax(q @ k.T, axis=0) @ v,
    "the sum is of something else": lambda q, k, v: (
        (e := jnp.exp((s := q @ k.T) - s.max(1, keepdims=True))) / (e + 1).sum(1, keepdims=True) @ v
    ),
    "a gradient": jax.grad(lambda *qkv: jnp.sin(plain(*qkv)).sum(), (0, 1, 2)),
}


@pytest.mark.parametrize("case", ALIKE)
def test_any_sums_of_scores_will_do(case):
    assert products_left(ALIKE[case], GPU) == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_a_gradients_row_sums_come_from_the_result_whatever_their_sign(sign):
    def row_sums(q, k, v):
        weights = jax.nn.softmax(q @ k.T / 4)
        result = weights @ v
        terms = weights * jnp.einsum("qd,kd->qk", jnp.sin(result), v)
        sums = (terms if sign > 0 else -terms).sum(1, keepdims=True)
        return (terms + weights * sums) @ k

    x = jax.ShapeDtypeStruct((64, 16), "f")
    assert products_left(row_sums, GPU) == 0
    optimized(module := module_of(row_sums, x, x, x), GPU)
    *_, last = (x for x in module.entry.instructions if x.name == "attention_fusion")
    assert "reduce" not in opcodes(last.called[0])


def test_effects_stay_in_order_around_kernels_that_could_have_been_one():
    def logged(q, k, v):
        scores = q @ k.T
        jax.debug.callback(print, scores.max(1))
        other = io_callback(np.negative, jax.ShapeDtypeStruct(v.shape, v.dtype), v)
        return jnp.exp(scores) @ other

    x = jax.ShapeDtypeStruct((64, 16), "f")
    optimized(module := module_of(logged, x, x, x), GPU)
    steps = [x.name or x.opcode for x in module.entry.instructions]
    assert [x for x in steps if x in ("attention_fusion", "custom-call")] == [
        "attention_fusion",
        "custom-call",
        "custom-call",
        "attention_fusion",
    ]


OTHERS = {
    "the weights are a result too": lambda q, k, v: (w := jax.nn.softmax(q @ k.T), w @ v),
    "a row's statistic is used down a column": lambda q, k, v: (
        jnp.exp((s := q @ k.T) - s.max(1)[None]) @ v
    ),
    "the scores are sorted": lambda q, k, v: jax.nn.softmax(jnp.sort(q @ k.T)) @ v,
}


@pytest.mark.parametrize("case", OTHERS)
def test_what_only_looks_like_attention_stays(case):
    assert products_left(OTHERS[case], GPU) == 2
