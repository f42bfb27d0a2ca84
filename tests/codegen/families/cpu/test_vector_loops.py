import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.kernel.values import Primitive, Reduce, only
from tests.codegen.plans import computes, planned, shaped
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import check_against_reference, module_of, reference, run_with_lanes
from tests.oracle import assert_same, random_arguments


def check_exactly(function, *args):
    """With every width of vector, and in the interpreter. Sums of these inputs do not round."""
    inputs = random_arguments(module := module_of(function, *args), is_summable=True)
    expected = reference(module, inputs)
    for lanes in (4, 8, 16):
        assert_same(run_with_lanes(module_of(function, *args), inputs, lanes), expected)
    assert_same(run_interpreted(module_of(function, *args), inputs, cpu_target("avx2")), expected)


ROW_FOLDS = {
    "product": lambda x, w: x @ w,
    "extremes": lambda x, w: (x.max(1), (x + w).min(1)),
    "argmax": lambda x, w: x.argmax(1),
    "centred": lambda x, w: (x - x.max(1, keepdims=True)).sum(1),
    "any": lambda x, w: (x > w).any(1),
    "gathered": lambda x, w: x[jnp.arange(len(x)) * 7 % 50].sum(1),
}


@pytest.mark.parametrize("name", ROW_FOLDS)
@pytest.mark.parametrize(
    ("dtype", "rows", "length"), [("float32", 70, 50), ("int32", 131, 11), ("float64", 64, 33)]
)
def test_short_rows_are_reduced_a_block_at_a_time(name, dtype, rows, length):
    args = shaped(dtype, rows, length), shaped(dtype, length)
    with jax.enable_x64(dtype == "float64"):
        check_exactly(ROW_FOLDS[name], *args)
        if length > 16:
            assert any(x.tiling.by_lane for x in computes(ROW_FOLDS[name], *args))


@pytest.mark.parametrize(("rows", "length"), [(20, 50), (200, 4000)])
def test_few_rows_and_long_rows_are_reduced_one_by_one(rows, length):
    args = shaped("float32", rows, length), shaped("float32", length)
    assert not any(x.tiling.by_lane for x in computes(jnp.matmul, *args))


@pytest.mark.parametrize("function", [lambda x, w: w @ x, lambda x, w: (x * w[:, None]).sum(0)])
@pytest.mark.parametrize("rows", [200, 253, 255])
def test_a_sum_down_short_rows_has_several_totals(function, rows):
    args = shaped("float32", rows, 27), shaped("float32", rows)
    (compute,) = computes(function, *args, cpu="avx512")
    assert len(only(Reduce, compute.nest.values)) == 4
    check_exactly(function, *args)


def chain(x, table):
    first = x
    for n in range(30):
        x = jnp.where(x > n, x * 0.5, x + 3) - (table[x.astype(int) % 9] if n == 12 else 1)
        first = x if n == 3 else first
    return x, first, x > first


@pytest.mark.parametrize("dims", [(4096,), (20_011,), (9, 515)])
def test_a_long_chain_runs_in_stages(dims):
    args = shaped("float32", *dims), shaped("float32", 9)
    assert max(len(x.tiling.fissions) for x in computes(chain, *args)) >= 2
    check_exactly(chain, *args)


def test_stages_may_overwrite_their_input():
    def steps(x, table):
        return lax.fori_loop(0, 3, lambda _, x: chain(x, table)[0], x)

    args = shaped("float32", 20_011), shaped("float32", 9)
    assert any(x.tiling.fissions for x in computes(steps, *args))
    check_against_reference(module_of(steps, *args))


def test_short_chains_and_small_arrays_have_no_stages():
    assert not any(x.tiling.fissions for x in computes(jnp.tanh, shaped("float32", 50_000)))
    small = computes(chain, shaped("float32", 500), shaped("float32", 9))
    assert not any(x.tiling.fissions for x in small)


def coil(points, centres):
    apart = points[:, None] - centres
    size = jnp.linalg.norm(apart, axis=-1, keepdims=True) + 0.2
    return (jnp.cross(centres, apart) / size**3).sum(1)


def gravity(points, centres):
    def pull(a, b):
        return (b - a) / (jnp.linalg.norm(a - b) + 0.1) ** 3

    return jax.vmap(lambda a: jax.vmap(pull, (None, 0))(a, centres).sum(0))(points)


def forces(points, centres):
    return jax.grad(lambda p: (1 / jnp.sqrt(((p[:, None] - centres) ** 2).sum(-1) + 1)).sum())(
        points
    )


@pytest.mark.parametrize("function", [coil, gravity, forces])
def test_a_sum_over_all_pairs_stores_no_pairs_and_finds_each_distance_once(function):
    args = shaped("float32", 900, 3), shaped("float32", 700, 3)
    module, _ = planned(function, *args)
    assert max(y.size for x in module.entry.instructions for y in x.shape.leaves()) < 900 * 70
    roots = [
        x.nest.regions.trips(-1)
        for x in computes(function, *args)
        for value in only(Primitive, x.nest.values)
        if value.opcode == "sqrt"
    ]
    assert 900 * 700 <= sum(roots) < 2 * 900 * 700
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(n, 3)).astype(np.float32) for n in (90, 170)]
    check_against_reference(module_of(function, *inputs), inputs, rtol=1e-4)


def test_a_few_long_sums_share_their_weights():
    def weighted(x, w):
        return (x * (abs(w) + 1)[:, None]).sum(0)

    args = shaped("int32", 3000, 3), shaped("int32", 3000)
    check_exactly(weighted, *args)
    check_exactly(lambda x, w: weighted(x.T, w), shaped("int32", 3, 3000), args[1])


@pytest.mark.parametrize("extreme", [jax.ops.segment_min, jax.ops.segment_max, jax.ops.segment_sum])
@pytest.mark.parametrize(
    ("dtype", "length"), [("float32", 3), ("int32", 6), ("float64", 3), ("int8", 7), ("float16", 2)]
)
def test_a_short_row_is_scattered_as_one_vector(extreme, dtype, length):
    def fold(rows, segments):
        return extreme(rows, segments % 50 - 5, 40)

    with jax.enable_x64(dtype == "float64"):
        many = shaped(dtype, 40_000, length), shaped("int32", 40_000)
        scatters = [x for x in computes(fold, *many) if x.nest.regions.trips(-1) > 30_000]
        assert [x.tiling.blocks[0].size for x in scatters if x.nest.serial] == [length]
        check_exactly(fold, shaped(dtype, 200, length), shaped("int32", 200))


def test_a_scattered_row_may_be_wider_than_a_register():
    def fold(wide, narrow, segments):
        return jax.ops.segment_max(
            jnp.maximum(wide, 2 * wide).astype("float32") * narrow, segments % 9, 9
        )

    with jax.enable_x64(True):
        check_exactly(
            fold, *(shaped(x, 60, 11) for x in ("float64", "float32")), shaped("int32", 60)
        )


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize("length", [9, 16, 33, 64, 65])
def test_a_gather_from_one_short_row(length, dtype):
    rng = np.random.default_rng(length)
    x, places = rng.integers(99, size=(7, length)).astype(dtype), rng.integers(length, size=(7, 40))
    with jax.enable_x64():
        np.testing.assert_array_equal(jax.jit(lambda x, i: x[:, i])(x, places[0]), x[:, places[0]])
        got = jax.jit(lambda x, i: jnp.take_along_axis(x[2:], i[2:], 1, mode="clip"))(x, places)
    np.testing.assert_array_equal(got, np.take_along_axis(x, places, 1)[2:])
