"""Kinds of program that can be many times slower than they need be. Nothing here is timed."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.cliffs.programs import random_program
from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.dump import Dump
from jax_kiln.codegen.families.table import KernelTable
from jax_kiln.codegen.pipeline import optimize
from jax_kiln.support.options import Options
from tests.helpers import check_against_reference, module_of, optimized

TARGET = cpu_target("avx2")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def instructions(function, *args, fusion="model"):
    module = module_of(function, *args)
    kernels = KernelTable(TARGET)
    options = Options(fusion=fusion)
    optimize(module, kernels, Timer(TARGET), Dump(options), options)

    def counted(computation):
        total = 0
        for x in computation.instructions:
            if x.opcode == "fusion" and x.shape.nbytes:
                kernels.number(x)
                total += kernels.work(x).instructions
            else:
                total += x.attrs.get("trips", 1) * sum(map(counted, x.called))
        return total

    return counted(module.entry)


@pytest.mark.parametrize("seed", range(60))
def test_fusion_never_multiplies_a_programs_instructions(seed):
    program = random_program(seed)
    with jax.enable_x64(program.dtype == "float64"):
        function, args = dataclasses.replace(program, steps=program.steps[:12]).build()
        fused, unfused = (instructions(function, *args, fusion=x) for x in ("model", "never"))
    assert fused <= 2 * unfused


def test_the_finder_prints_its_table():
    command = [sys.executable, "-m", "benchmarks.cliffs", "--count=2", "--worst=1"]
    output = subprocess.check_output(command, text=True)
    assert output.count("| To ") == 3 and output.count("cut down") == 1


def heavy(x):
    return jnp.exp(jnp.sin(x) ** 1.7)


def in_loop(step):
    return lambda x, w: lax.fori_loop(0, 50, lambda _, x: jnp.tanh(step(w) @ x), x)


CHEAP = {
    "rows share their work under a concatenate": (
        lambda a, v: jnp.concatenate([a * heavy(v), v[None]]),
        f32(500, 1),
        f32(500),
    ),
    "or under an update": (
        lambda a, v: jnp.zeros((600, 500)).at[7:507].set(a * heavy(v)),
        f32(500, 1),
        f32(500),
    ),
    "maths comes before a meshgrid": (lambda v: sum(map(heavy, jnp.meshgrid(v, v))), f32(500)),
    "and before a tile": (lambda v: heavy(jnp.tile(v, 500)), f32(500)),
    "a transposed matrix times a vector": (lambda a, v: v[None] @ a.T, f32(125, 2000), f32(2000)),
    "a transpose with sums of its rows": (lambda x: x.T / x.T.sum(1, keepdims=True), f32(400, 400)),
    "appending copies once": (lambda v: functools.reduce(jnp.append, [v] * 25), f32(10_000)),
    "a pad's border computes nothing": (
        lambda x, v: x + jnp.pad(heavy(v), 240),
        f32(500, 500),
        f32(20, 20),
    ),
    "bytes are transposed in squares": (
        lambda x: x ^ x.T,
        jax.ShapeDtypeStruct((500, 500), np.uint8),
    ),
}


@pytest.mark.parametrize("case", CHEAP)
def test_a_quarter_of_a_million_elements_take_about_as_many_instructions(case):
    assert instructions(*CHEAP[case]) < 300_000


def test_tasks_do_not_each_repeat_a_long_sum_of_everything():
    kernels = optimized(module := module_of(lambda x: (y := heavy(x)) / y.sum(), f32(8000)), TARGET)
    for x in (each for each in module.entry.instructions if each.name == "reduce_fusion"):
        kernels.number(x)
    assert [kernels.work(x).tasks for x in kernels.fusions] == [1]


def body_opcodes(function, *args):
    optimized(module := module_of(function, *args), TARGET)
    *_, loop = (x for x in module.entry.instructions if x.opcode == "while")
    steps = loop.called[1].instructions
    return {y.opcode for x in steps for y in (x, *(x.called[0].instructions if x.called else ()))}


@pytest.mark.parametrize(
    "step, opcode, shape",
    [
        (jnp.linalg.inv, "custom-call", (100, 100)),
        (lambda w: lax.fori_loop(0, 5, lambda _, w: jnp.sin(w @ w), w), "sine", (100, 100)),
        (lambda w: w + w.argmax(0), "reduce", (100, 100)),
        (lambda w: heavy(w[:, None] - w), "exponential", (100,)),
        (lambda w: w @ w.T - 1, "subtract", (100, 5)),
    ],
    ids=[
        "a factorisation",
        "a loop",
        "several results",
        "larger than its inputs",
        "a shallow product",
    ],
)
def test_invariant_work_leaves_a_loop(step, opcode, shape):
    assert opcode not in body_opcodes(in_loop(step), f32(100), f32(*shape))


def test_a_loop_that_might_never_end_stays_in_one_that_might_never_run():
    def function(x, w):
        def step(x):
            return lax.while_loop(lambda w: w[0, 0] < 1, lambda w: w @ w, w) @ x

        return lax.while_loop(lambda x: x[0] < 0, step, x)

    assert "while" in body_opcodes(function, f32(100), f32(100, 100))


def test_a_scans_history_keeps_time_outermost():
    optimized(
        module := module_of(
            lambda x: lax.scan(lambda x, _: (x @ x.mT @ x,) * 2, x, length=99)[1].sum(0),
            f32(12, 12, 4),
        ),
        TARGET,
    )
    stored = [leaf for x in module.host_instructions() for leaf in x.shape.leaves()]
    assert {x.minor_to_major[-1] for x in stored if x.dims[:1] == (99,)} == {0}


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("exponent", [0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, 3.0, -2.0, -2.5, 7.0])
def test_a_constant_exponent_keeps_the_special_values_and_the_bound(dtype, exponent):
    info = jnp.finfo(dtype)
    x = np.r_[
        np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, np.random.default_rng(0).normal(0, 9, 999)
    ].astype(dtype)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        got = np.asarray(jax.jit(lambda x: x**exponent)(x)).astype(np.longdouble)
        want = np.array([np.float64(each) for each in x], np.longdouble) ** np.full(
            len(x), exponent, np.longdouble
        )
    np.testing.assert_allclose(
        got, want, rtol=float(info.eps) * (1.01 if dtype == "float64" else 0.51)
    )
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


@pytest.mark.parametrize("choose, sign", [(lax.approx_max_k, -1), (lax.approx_min_k, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_approximate_top_k_is_exact_and_sorts_no_whole_row(choose, sign, axis):
    x = np.random.default_rng(0).permutation(900 * 800).reshape(900, 800).astype("f")
    function = functools.partial(choose, k=7, reduction_dimension=axis)
    order = np.argsort(sign * x, axis).take(range(7), axis)
    np.testing.assert_array_equal(jax.jit(function)(x), [np.take_along_axis(x, order, axis), order])
    optimized(module := module_of(function, x), TARGET)
    assert (
        max(each.shape.size for each in module.instructions() if each.opcode == "argsort")
        < x.size / 4
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16"])
@pytest.mark.parametrize("shape", [(64, 64), (131, 77)])
def test_narrow_transposes_are_right(dtype, shape):
    x = jax.ShapeDtypeStruct(shape, dtype)
    check_against_reference(module_of(lambda x, y: jnp.maximum(x.T, y.reshape(shape[::-1])), x, x))


SEAMS = {
    "a pad": lambda x: jnp.abs(jnp.pad(x[:90, :70] * 3, ((100, 110), (7, 223)))) + x,
    "a reversed one": lambda x: jnp.pad(x[:90] * 3, ((17, 193), (0, 0)))[::-1] + x,
    "a strided one": lambda x: jnp.pad(x[:90] * 3, ((101, 409), (0, 0)))[::2] + x,
    "a concatenate": lambda x: jnp.concatenate([x[:, 99:] // 3, x[:, :99] % 5], 1) + x,
    "one under a sum": lambda x: (jnp.concatenate([x[99:] // 3, x[:99] % 5]) * x).sum(1),
}


@pytest.mark.parametrize("case", SEAMS)
def test_a_nest_that_is_cut_at_its_seams_is_right(case):
    x = jax.ShapeDtypeStruct((300, 300), np.int32)
    check_against_reference(module_of(SEAMS[case], x))
    kernels = optimized(module := module_of(SEAMS[case], x), TARGET)
    fusions = (each for each in module.entry.instructions if each.opcode == "fusion")
    assert max(len(kernels.programs(kernels.number(each))) for each in fusions) > 1


def programs_of(function, *args, target=TARGET):
    kernels = optimized(module := module_of(function, *args), target)
    fusions = (each for each in module.entry.instructions if each.opcode == "fusion")
    return [program for each in fusions for program in kernels.programs(kernels.number(each))]


def test_a_product_that_only_even_rows_need_is_not_computed_for_odd_ones():
    def function(x):
        even, odd = ((0, 1, 1), (0, 0, 0), (0, 0, 0)), ((1, 0, 1), (0, 0, 0), (0, 0, 0))
        return lax.pad(x @ x, 0, even) + lax.pad(x, 0, odd)

    x = jax.ShapeDtypeStruct((3000, 4, 4), np.int32)
    check_against_reference(module_of(function, x))
    assert len(programs_of(function, x)) == 2


def test_work_that_a_short_row_shares_stays_outside_its_loop():
    def function(x, row):
        return heavy(heavy(x).T[..., None] * row)

    (program,) = programs_of(function, f32(900, 24), f32(7))
    assert program.body[0].tiling.order[-1].extent == 7


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_wide_blocks_of_lanes_that_lie_far_apart_are_right(dtype):
    def function(x):
        return lax.fori_loop(0, 5, lambda _, y: x + jnp.roll(y, 1, -1), x)

    check_against_reference(module_of(function, jax.ShapeDtypeStruct((384, 12), dtype)))


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize("length", [12, 37])
def test_joined_strided_slices_are_right(step, length):
    def function(x):
        joined = jnp.concatenate([x[:, 1::step] * 3, x[:, ::step]], 1)
        return joined - joined.max(1, keepdims=True)

    check_against_reference(module_of(function, jax.ShapeDtypeStruct((50, length), np.int32)))


@pytest.mark.parametrize("length", [5, 7])
def test_heavy_work_is_staged_when_vectors_run_across_rows(length):
    def function(x):
        y = functools.reduce(lambda y, _: y * y + x ^ 5, range(30), x.astype("i")) % 99
        return (y := y.astype("f")) - y.max(1, keepdims=True)

    x = jax.ShapeDtypeStruct((3001, length), np.int32)
    check_against_reference(module_of(function, x))
    (program,) = programs_of(function, x)
    assert program.body[0].tiling.staged


def test_calls_of_the_maths_library_are_worth_threads():
    with jax.enable_x64(True):
        (program,) = programs_of(lax.erf, jax.ShapeDtypeStruct((5000,), np.float64))
    assert program.body[0].tiling.shares


@pytest.mark.parametrize("row, width", [(3, 3), (4, 4), (12, 4)])
def test_a_scatters_vectors_fit_its_short_rows(row, width):
    at = jax.ShapeDtypeStruct((9000,), np.int32)
    programs = programs_of(lambda x, i: jax.ops.segment_max(x, i, 50), f32(9000, row), at)
    (program,) = (x for x in programs if x.body[0].nest.serial)
    assert [block.size for block in program.body[0].tiling.blocks] == [width][: width > 1]


def test_vectors_do_not_overlap_in_rows_of_five():
    def function(x, v):
        return jnp.roll(x[:, None] * v, 1, 1) + 1

    (program,) = programs_of(function, f32(6400), f32(5))
    assert program.body[0].tiling.blocks[0].axis.extent == 6400


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
def test_distances_between_long_rows_take_one_row_at_a_time_in_vectors(cpu):
    def tiling(length):
        def distances(a, b):
            return ((a[:, None] - b) ** 2).sum(-1)

        (program,) = programs_of(distances, *[f32(384, length)] * 2, target=cpu_target(cpu))
        return program.body[0].tiling

    assert not tiling(384).blocks and tiling(384).fold_blocks
    assert tiling(64).by_lane


def growing(x, count, axis):
    rows = jnp.stack([jnp.ones_like(x), x], axis)
    for _ in range(count):
        last, before = (lax.index_in_dim(rows, n, axis, keepdims=False) for n in (-1, -2))
        new = jnp.abs(2 * x * last - before) / 3
        rows = jnp.concatenate([rows, jnp.expand_dims(new, axis)], axis)
    return rows


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_that_are_read_back_from_a_growing_array_are_computed_once(axis):
    few, many = (functools.partial(growing, count=n, axis=axis) for n in (12, 48))
    assert instructions(many, f32(5000)) <= 6 * instructions(few, f32(5000))
    check_against_reference(module_of(many, f32(5000)))


@pytest.mark.parametrize("mode", ["mirror", "reflect", "wrap"])
def test_resampling_stores_no_stacks_of_indices(mode):
    def warp(volume, places):
        return jax.scipy.ndimage.map_coordinates(volume, list(places), 1, mode=mode)

    module = module_of(warp, f32(20, 20, 20), f32(3, 20, 20, 20))
    optimized(module, TARGET)
    stored = (
        y for x in module.entry.instructions if x.opcode == "fusion" for y in x.shape.leaves()
    )
    assert max(x.size for x in stored) == 20**3
    rng = np.random.default_rng(0)
    args = [rng.uniform(-9, 9, x).astype(np.float32) for x in ((5, 6, 7), (3, 40))]
    check_against_reference(module_of(warp, *args), args)


@pytest.mark.parametrize(
    ("dims", "count", "along"), [((300,), 20, 0), ((9, 40), 16, 0), ((300,), 9, 1), ((30,), 20, 1)]
)
def test_many_long_columns_are_stacked_as_rows(dims, count, along):
    def features(x):
        return jnp.stack([x * n for n in range(count)], -1)

    module = module_of(features, f32(*dims))
    optimized(module, TARGET)
    assert [x["dimension"] for x in module.instructions() if x.opcode == "concatenate"] == [along]
    check_against_reference(module_of(features, f32(*dims)))


def test_flipping_one_spin_by_its_neighbours_does_not_copy_the_lattice():
    def step(spins, key):
        at = jax.random.randint(key, (), 0, len(spins))
        flips = jax.random.uniform(key) < jnp.exp(-spins[at] * spins[at - 1])
        return spins.at[at].multiply(jnp.where(flips, -1, 1)), None

    def sweep(spins, keys):
        return lax.scan(step, spins, keys)[0]

    keys = jax.ShapeDtypeStruct((100, 2), np.uint32)
    small, large = (instructions(sweep, f32(n), keys) for n in (1000, 100_000))
    assert large - small < 100_000
