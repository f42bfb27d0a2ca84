import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.families.shared import grid
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.hlo.ops.grids import grid_in
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import module_of, optimized, reference
from tests.oracle import assert_same

CPU, GPU = cpu_target("avx2"), gpu_target("sm_90")
X = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) % 7


def schedule_of(call, target=CPU):
    module = module_of(call, X)
    kernels = optimized(module, target)
    (fusion,) = filter(grid_in, module.host_instructions())
    return next(grid.schedules(grid.match(kernels.kernel(fusion), target)))


def increment(x, out):
    out[...] = x[...] + 1


def by_blocks(kernel, sizes, index_map, **options):
    block = pl.BlockSpec((8, 8), index_map)
    return pl.pallas_call(kernel, X, grid=sizes, in_specs=[block], out_specs=block, **options)


@pytest.mark.parametrize(
    ("sizes", "index_map", "parallel"),
    [
        ((8, 8), lambda i, j: (i, j), (0, 1)),
        ((8, 3, 8), lambda i, k, j: (7 - j, i), (0, 2)),
        ((2, 4), lambda i, j: (4 * i + j, 0), (0, 1)),
        ((4, 4), lambda i, j: (i + j, 0), ()),
        ((64,), lambda i: (i // 8, i % 8), (0,)),
        ((64,), lambda i: (i // 8, i % 4), ()),
        ((8, 8), lambda i, j: (i, (i + j) % 8), (0, 1)),
        ((8, 8), lambda i, j: (i, jnp.minimum(i, j)), (0,)),
    ],
)
def test_programs_are_parallel_where_their_blocks_differ(sizes, index_map, parallel):
    assert schedule_of(by_blocks(increment, sizes, index_map)).parallel == parallel


@pytest.mark.parametrize(("length", "parallel"), [(8, (0,)), (9, ())])
def test_programs_are_parallel_where_their_own_slices_differ(length, parallel):
    def kernel(x, out):
        out[pl.ds(pl.program_id(0) * 8, length), :] = x[:length]

    assert schedule_of(pl.pallas_call(kernel, X, grid=(7,))).parallel == parallel


def test_a_program_that_reads_anothers_block_in_place_waits_for_it():
    specs = {"in_specs": [pl.BlockSpec((8, 64), lambda i: (i, 0))], "grid": (7,)}
    below = pl.BlockSpec((8, 64), lambda i: (i + 1, 0))
    call = pl.pallas_call(increment, X, out_specs=below, input_output_aliases={0: 0}, **specs)
    assert schedule_of(call).parallel == ()


def carrying(is_first):
    def kernel(x, out, total):
        pl.when(is_first(*map(pl.program_id, (0, 1))))(lambda: total.__setitem__(..., x[...]))
        out[...] = total[...] = total[...] + x[...]

    return by_blocks(kernel, (8, 8), lambda i, j: (i, j), scratch_shapes=[pl.ANY((8, 8), X.dtype)])


@pytest.mark.parametrize(
    ("is_first", "parallel"),
    [
        (lambda i, j: i >= 0, (0, 1)),
        (lambda i, j: j == 0, (0,)),
        (lambda i, j: i == 0, ()),
        (lambda i, j: (i == 0) & (j == 0), ()),
        (lambda i, j: j == 1, ()),
    ],
)
def test_programs_that_share_scratch_take_turns(is_first, parallel):
    assert schedule_of(carrying(is_first)).parallel == parallel


def attend(x, out):
    def step(j, state):
        top, total = state
        keys = x[pl.ds(j * 16, 16), :]
        scores = jnp.dot(x[pl.ds(pl.program_id(0) * 32, 32), :], keys.T, precision="highest")
        top = jnp.maximum(top, scores.max(1))
        return top, total + jnp.dot(scores - top[:, None], keys, precision="highest")

    start = jnp.zeros(32), jnp.zeros((32, 64))
    top, total = lax.fori_loop(0, 2 * pl.program_id(0) + 2, step, start)
    out[...] = total - top[:, None]


def roll(x, out):
    out[...] = lax.fori_loop(0, 3, lambda _, y: y + jnp.roll(y, 1, 0), x[...])


def grow(x, out):
    out[...] = lax.while_loop(lambda y: y.max() < 100, lambda y: 2 * y + 1, x[...])


CALLS = {
    "a loop on a total": by_blocks(grow, (8, 8), lambda i, j: (i, j)),
    "attention": pl.pallas_call(
        attend, X, grid=(2,), out_specs=pl.BlockSpec((32, 64), lambda i: (i, 0))
    ),
    "scratch": carrying(lambda i, j: j == 0),
    "scratch from zero": carrying(lambda i, j: j == 1),
    "indexed state": by_blocks(roll, (8, 8), lambda i, j: (i, j)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_spills_only_what_is_indexed(name):
    assert bool(schedule_of(CALLS[name], GPU).spilled_bytes) == (name == "indexed state")


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", CALLS)
def test_the_loop_program_means_what_the_grid_does(name, target):
    wanted = reference(module_of(CALLS[name], X), [X])
    assert_same(run_interpreted(module_of(CALLS[name], X), [X], target), wanted)


def test_a_long_grid_is_dealt_out_in_few_tasks():
    long, block = jax.ShapeDtypeStruct((10007, 64, 64), X.dtype), (None, 64, 64)
    call = pl.pallas_call(
        roll, long, grid=(10007,), out_specs=pl.BlockSpec(block, lambda i: (i, 0, 0))
    )
    assert schedule_of(call).parts == (251,)
    assert schedule_of(call, GPU).parts == (1001,)
