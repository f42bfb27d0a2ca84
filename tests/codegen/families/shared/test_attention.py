"""Sizes are small, on a target that is told that nothing fits in its cache."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.families.planning import candidates
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import ON_GPU, module_of, opcodes, optimized, reference, running_target
from tests.oracle import assert_same

TARGET = dataclasses.replace(running_target(), cached_bytes=0 if ON_GPU else 20_000)
QUERIES, KEYS = (45, 75) if ON_GPU else (150, 301)
attend = jax.nn.dot_product_attention


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4


def weighed(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def triangle(q, k, diagonal=0):
    return jnp.tri(q.shape[1], k.shape[1], diagonal, dtype=bool)


def divided_last(q, k, v):
    powers = jnp.exp((scores := scores_of(q, k)) - scores.max(-1, keepdims=True))
    return weighed(powers, v) / powers.sum(-1).mT[..., None]


def capped(q, k, v):
    return weighed(
        jax.nn.softmax(jnp.where(triangle(q, k), 5 * jnp.tanh(scores_of(q, k) / 5), -jnp.inf)), v
    )


def by_logarithms(q, k, v):
    scores = scores_of(q, k)
    return weighed(jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True)), v)


def heads_in_the_batch(q, k, v):
    q, k, v = (x[0].swapaxes(0, 1) for x in (q, k, v))
    scores = (q @ k.mT).reshape(1, 2, q.shape[1], -1)
    return jax.nn.softmax(scores).reshape(2, q.shape[1], -1) @ v


SPELLINGS = {
    "plain": attend,
    "causal": functools.partial(attend, is_causal=True),
    "window": functools.partial(attend, local_window_size=(9, 3)),
    "grouped queries": lambda q, k, v: attend(q, k[:, :, :1], v[:, :, :1], is_causal=True),
    "lengths": functools.partial(
        attend, query_seq_lengths=np.int32([33]), key_value_seq_lengths=np.int32([21])
    ),
    "bias": lambda q, k, v: attend(
        q, k, v, jnp.sin(jnp.arange(1.0 * k.shape[1]))[None, None, None]
    ),
    "rows masked throughout": lambda q, k, v: attend(q, k, v, mask=triangle(q, k, -5)[None, None]),
    "narrower values": lambda q, k, v: weighed(jax.nn.softmax(scores_of(q, k)), v[..., :9]),
    "remat": jax.checkpoint(functools.partial(attend, is_causal=True)),
    "divided last": divided_last,
    "capped": capped,
    "by logarithms": by_logarithms,
    "heads in the batch": heads_in_the_batch,
}


def with_gradients(function):
    return jax.value_and_grad(lambda *qkv: jnp.sin(function(*qkv).astype("f")).sum(), (0, 1, 2))


def program(function, dtype=np.float32, queries=QUERIES, keys=KEYS):
    rng = np.random.default_rng(0)
    args = [rng.normal(size=(1, n, 2, 20)).astype(dtype) for n in (queries, keys, keys)]
    with jax.default_matmul_precision("highest"):
        module, traced = module_of(function, *args), jax.jit(function).lower(*args)
    # JAX 0.12 passes the arrays that a function closes over as its first arguments.
    return module, [*map(np.asarray, traced._lowering.const_args), *args]


def stores_no_scores(module, size=QUERIES * KEYS):
    stored = (x for x in module.entry.instructions if x.opcode != "parameter")
    return all(leaf.size < size for x in stored for leaf in x.shape.leaves())


@pytest.mark.parametrize("name", SPELLINGS)
def test_results_and_gradients_are_right_with_no_scores_stored(name):
    module, args = program(with_gradients(SPELLINGS[name]))
    expected = reference(module, args)
    compiled = build(module, TARGET, Options(verify=True))
    assert_same(direct.run(compiled.binary, args), expected, rtol=2e-5)
    assert stores_no_scores(module)


@pytest.mark.parametrize("wrap", [lambda f: f, with_gradients], ids=["results", "gradients"])
@pytest.mark.parametrize("shared", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("axis", [2, 3], ids=["heads", "features"])
def test_any_of_the_inputs_may_be_a_broadcast(axis, shared, wrap):
    def function(*qkv):
        first = (jnp.broadcast_to(jax.lax.index_in_dim(x, 0, axis), x.shape) for x in qkv)
        q, k, v = (
            y if is_shared else x for x, y, is_shared in zip(qkv, first, shared, strict=True)
        )
        return weighed(jax.nn.softmax(jnp.where(triangle(q, k), scores_of(q, k), -jnp.inf)), v)

    module, args = program(wrap(function))
    expected = reference(module, args)
    compiled = build(module, TARGET, Options(verify=True))
    assert_same(direct.run(compiled.binary, args), expected, rtol=2e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_store_no_scores_either(dtype):
    module, args = program(with_gradients(capped), dtype)
    expected = reference(module, args)
    compiled = build(module, TARGET, Options(verify=True))
    assert_same(
        direct.run(compiled.binary, args)[1:], expected[1:], rtol=8 * float(jnp.finfo(dtype).eps)
    )
    assert stores_no_scores(module)


@pytest.mark.parametrize("name", ["causal", "rows masked throughout", "divided last"])
def test_every_schedule_is_right(name):
    module, args = program(SPELLINGS[name])
    expected, kernels = reference(module, args), optimized(module, TARGET)
    (fusion,) = (x for x in module.entry.instructions if x.name == "attention_fusion")
    offered = candidates(kernels.kernel(fusion), TARGET)
    assert len(offered) > 1
    for schedules in offered:
        tuner = functools.partial(lambda chosen, fusions, _: [chosen] * len(fusions), schedules)
        compiled = build(program(SPELLINGS[name])[0], TARGET, Options(verify=True), None, tuner)
        assert_same(direct.run(compiled.binary, args), expected, rtol=1e-5)


@pytest.mark.parametrize("target", [cpu_target("avx2"), gpu_target("sm_90")], ids=["cpu", "gpu"])
def test_the_interpreter_agrees(target):
    module, args = program(with_gradients(capped), queries=70, keys=300)
    expected = reference(module, args)
    assert_same(
        run_interpreted(module, args, dataclasses.replace(target, cached_bytes=9000)),
        expected,
        2e-5,
    )
    assert stores_no_scores(module, 70 * 300)


def test_hidden_blocks_are_not_read():
    """As written, a weight of zero times NaN would make every result NaN."""
    module, (q, k, v) = program(SPELLINGS["causal"], queries=32, keys=1024 - 768 * ON_GPU)
    expected = reference(module, [q, k, v])
    v[:, -1] = np.nan
    assert_same(direct.run(build(module, TARGET, Options()).binary, [q, k, v]), expected, rtol=1e-5)


def test_a_row_whose_scores_are_all_minus_infinity_is_nan_as_written():
    def strictly_earlier(q, k, v):
        return weighed(jax.nn.softmax(jnp.where(triangle(q, k, -1), scores_of(q, k), -jnp.inf)), v)

    module, args = program(strictly_earlier)
    (result,) = direct.run(build(module, TARGET, Options()).binary, args)
    assert np.isnan(result[:, 0]).all() and np.isfinite(result[:, 1:]).all()


@pytest.mark.parametrize("name", ["plain", "causal", "grouped queries", "by logarithms"])
def test_a_gradient_takes_at_most_seven_products_beside_the_two_of_its_result(name):
    module, _ = program(with_gradients(SPELLINGS[name]), jnp.bfloat16)
    optimized(module, TARGET)
    kernels = [x.called[0] for x in module.entry.instructions if x.opcode == "fusion"]
    assert sum(opcodes(each).count("dot") for each in kernels) <= 2 + 7 + (name == "by logarithms")


@pytest.mark.parametrize("scale", [1e3, 1e9, 1e17])
def test_large_scores_choose_one_value(scale):
    """The largest score must cancel its own maximum exactly, however it is scaled."""
    module, (q, k, v) = program(SPELLINGS["causal"])
    args = [q * np.float32(scale), k * np.float32(scale), v]
    expected = reference(module, args)
    assert_same(direct.run(build(module, TARGET, Options()).binary, args), expected, rtol=1e-5)
