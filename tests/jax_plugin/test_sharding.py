"""Programs on four devices, through JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback, serialize_executable, topologies
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jax_kiln.hlo.ops.collectives import COLLECTIVES
from tests.helpers import ON_GPU, PLATFORM, output_of


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))


BOTH = ("x", "y")


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def collectives(compiled):
    return set(re.findall(rf"\b({'|'.join(COLLECTIVES)})(?:-start)?\(", compiled.as_text()))


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (3, 1), (2, 1), "SAME")


# The function, its arguments' shapes and specs, and the collectives that it should need.
PROGRAMS = {
    "elementwise": (lambda x: jnp.abs(x) * 2, [((8, 6), BOTH)], set()),
    "reshape": (lambda x: x.reshape(4, 2, 6).sum(1), [((8, 6), BOTH)], set()),
    "contraction": (jnp.matmul, [((6, 64), (None, BOTH)), ((64, 6), (BOTH,))], {"all-reduce"}),
    "uneven maximum": (lambda x: (x[:7] - 9).max(), [((8, 6), BOTH)], {"all-reduce"}),
    "argmax": (lambda x: x.argmax(0), [((8, 6), BOTH)], {"all-gather"}),
    "stencil": (
        lambda x: jnp.pad(x[2:] - x[:-2], ((1, 1), (0, 0))),
        [((64, 6), (BOTH,))],
        {"collective-permute"},
    ),
    "pooling": (pool, [((64, 6), (BOTH,))], {"collective-permute"}),
    "convolution": (
        lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
        [((1, 2, 32, 32), (None, None, *BOTH)), ((2, 2, 3, 3), ())],
        {"collective-permute"},
    ),
    "embedding": (lambda t: t[np.array([5, 0, 4000, 5])], [((4096, 16), (BOTH,))], {"all-reduce"}),
    "scatter": (lambda t: t.at[np.array([5, 63, 5])].add(1), [((64, 6), (BOTH,))], set()),
    "cache update": (
        lambda t, u: lax.dynamic_update_slice(t, u, (u[0, 0].astype(int) + 15, 0)),
        [((64, 6), (BOTH,)), ((9, 6), ())],
        set(),
    ),
    "loop": (lambda x: lax.fori_loop(0, 3, lambda n, x: x * 2 + n, x), [((8, 6), BOTH)], set()),
    "batch of solves": (
        lambda x: jnp.linalg.inv(x + 20 * np.eye(3)),
        [((8, 3, 3), (BOTH,))],
        set(),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_stays_partitioned(name, mesh):
    function, arrays, wanted = PROGRAMS[name]
    whole = [numbers(*shape) for shape, _ in arrays]
    args = [put(x, mesh, *spec) for x, (_, spec) in zip(whole, arrays, strict=True)]
    compiled = jax.jit(function).lower(*args).compile()
    assert collectives(compiled) == wanted
    expected = np.asarray(jax.jit(function)(*jax.device_put(whole, jax.devices("cpu")[0])))
    for shard in compiled(*args).addressable_shards:
        assert_allclose(shard.data, expected[shard.index], atol=1e-6)


@pytest.mark.parametrize("size", [5, 70_001], ids=["one round", "two rounds"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.complex64])
def test_all_reduce_gives_every_device_the_sum(size, dtype, mesh):
    x = numbers(4, size, dtype=dtype)
    total = jax.shard_map(
        lambda x: lax.psum(x, BOTH), mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH)
    )
    assert_array_equal(jax.jit(total)(x), np.broadcast_to(x.sum(0, dtype=dtype), x.shape))


def test_large_collectives_can_repeat_in_a_loop(mesh):
    def step(_, x):
        part = lax.psum_scatter(x, BOTH, scatter_dimension=1, tiled=True)
        return lax.all_gather(part, BOTH, axis=1, tiled=True) + x

    def repeated(x):
        return lax.fori_loop(0, trips, step, x)

    trips, x = 2 if ON_GPU else 50, numbers(8, 40_000, dtype=np.int32)
    result = jax.jit(jax.shard_map(repeated, mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH)))(x)
    for _ in range(trips):
        x = x + np.tile(x.reshape(4, 2, -1).sum(0, dtype=np.int32), (4, 1))
    assert_array_equal(result, x)


def test_a_failure_on_one_device_fails_the_others_and_the_next_call_works(mesh):
    def check(x):
        if x[0] < 0:
            raise ValueError("a negative shard")
        return x

    def body(x):
        return lax.psum(jax.pure_callback(check, jax.typeof(x), x), BOTH)

    f = jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH), check_vma=False)
    )
    with pytest.raises(Exception, match="a negative shard"):
        np.asarray(f(np.float32([1, 2, -3, 4])).addressable_shards[0].data)
    assert_array_equal(f(np.float32([1, 2, 3, 4])), [10] * 4)


def test_a_callback_runs_once_and_all_devices_get_its_answer(mesh):
    calls = []

    def f(x):
        return x + io_callback(lambda x: calls.append(x) or x[::-1], jax.typeof(x), x)

    x = numbers(8)
    assert_array_equal(jax.jit(f)(put(x, mesh, BOTH)), x + x[::-1])
    assert len(calls) == 1


def test_custom_partitioning_runs_the_users_code_on_each_shard(mesh):
    @custom_partitioning
    def marked(x):
        return x

    def partition(mesh, args, result):
        return mesh, lambda x: x + lax.axis_index("y"), result.sharding, (result.sharding,)

    marked.def_partition(partition, sharding_rule="i -> i")
    assert_array_equal(jax.jit(marked)(put(np.zeros(4, np.float32), mesh, "y")), [0, 0, 1, 1])


def test_inspect_array_sharding_reports_what_was_chosen(mesh):
    seen = []

    def f(x):
        jax.debug.inspect_array_sharding(x.T * 2, callback=seen.append)
        return x

    jax.jit(f)(put(numbers(4, 4), mesh, "x", "y"))
    assert seen[0].is_equivalent_to(NamedSharding(mesh, P("y", "x")), 2)


def test_a_program_for_an_imagined_topology_is_stored_and_runs_later(mesh):
    imagined = topologies.get_topology_desc(platform=PLATFORM, num_devices=4).devices
    rows = NamedSharding(Mesh(np.array(imagined), "i"), P("i"))
    lowered = jax.jit(lambda x: x - x.sum()).lower(
        jax.ShapeDtypeStruct((8,), np.float32, sharding=rows)
    )
    stored = serialize_executable.serialize(lowered.compile())
    loaded, x = serialize_executable.deserialize_and_load(*stored), numbers(8)
    assert_array_equal(loaded(put(x, mesh, BOTH)), x - x.sum())


def test_an_automatic_layout_lets_a_transpose_read_in_order():
    free = Format(Layout.AUTO, jnp.zeros(()).sharding)
    shape, x = jax.ShapeDtypeStruct((64, 96), np.float32), numbers(64, 96)
    for function, expected in ((lambda x: x.T * 2, (1, 0)), (lambda x: x * 2, (0, 1))):
        compiled = jax.jit(function, in_shardings=free).lower(shape).compile()
        (chosen,), _ = compiled.input_formats
        assert chosen.layout.major_to_minor == expected
        assert_array_equal(compiled(jax.device_put(x, chosen)), function(x))


def test_a_layout_constraint_is_how_the_array_is_stored():
    def f(x):
        return with_layout_constraint(x * 2, Layout((1, 0))) + 1

    x = numbers(16, 24)
    compiled = jax.jit(f).lower(x).compile()
    assert re.search(r"f32\[16,24\]\{0,1\} fusion", compiled.as_text())
    assert_array_equal(compiled(x), x * 2 + 1)


def test_offloaded_residuals_move_from_the_device_to_the_host_figures():
    def gradient(policy):
        def layer(x, w):
            return jnp.sin(checkpoint_name(x @ w, "wide")) @ w.T, None

        def loss(x, weights):
            return lax.scan(jax.checkpoint(layer, policy=policy), x, weights)[0].sum()

        return (
            jax.jit(jax.grad(loss), compiler_options={"kiln_overlap_bytes": 0})
            .lower(*args)
            .compile()
        )

    args, policies = (numbers(32, 4), numbers(8, 4, 64) / 16), jax.checkpoint_policies
    kept = gradient(policies.save_only_these_names("wide"))
    offloaded = gradient(
        policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=["wide"],
            offload_src="device",
            offload_dst="pinned_host",
        )
    )
    before, after, residuals = kept.memory_analysis(), offloaded.memory_analysis(), 8 * 32 * 64 * 4
    assert before.host_temp_size_in_bytes == 0 and after.host_temp_size_in_bytes >= residuals
    assert after.temp_size_in_bytes < before.temp_size_in_bytes - residuals / 2
    assert ":S(5)}" in offloaded.as_text() and ":S(5)}" not in kept.as_text()
    assert_allclose(offloaded(*args), kept(*args), rtol=1e-5, atol=1e-5)


def test_many_more_devices_than_cores_finish():
    code = """
import jax, numpy as np
from jax import lax
f = jax.pmap(lambda x: lax.fori_loop(0, 20, lambda _, x: lax.pmax(x, "i") + x % 2, x), "i")
print(int(np.asarray(f(np.arange(48))).max()))"""
    assert output_of(code, JAX_NUM_CPU_DEVICES="48", JAX_PLATFORMS="kiln") == "67"


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2fnuz"])
def test_extremes_of_floats_that_have_no_infinity(mesh, name):
    def extremes(x):
        scattered = jnp.ones(3, x.dtype).at[np.arange(8) % 2].max(x)
        return x.max(), x[:7].min(), scattered

    x = put(np.array([1, 2, 4, 1, 2, 1, 1, 2], jnp.dtype(name)), mesh, BOTH)
    assert [y.astype(float).tolist() for y in jax.jit(extremes)(x)] == [4, 1, [4, 2, 1]]
