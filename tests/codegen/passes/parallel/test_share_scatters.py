import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.hlo.dtypes import BF16
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.helpers import ON_GPU, compile_module, module_of, optimized, reference

RNG = np.random.default_rng(0)
TABLE, ROWS = (RNG.normal(size=(n, 20)).astype(np.float32) for n in (700, 301))
PLACES = RNG.integers(-750, 750, (3, 301), np.int32) // 7 * 7  # They collide, and some stray.
ARGS = [TABLE, PLACES, ROWS]


def slow_memory(threads):
    """On it even a small scatter is worth sharing."""
    return dataclasses.replace(cpu_target(), threads=threads, bandwidths=((math.inf, 1e6),))


def is_shared(module):
    return any(x.opcode == "scatter-by-owner" for x in module.instructions())


def in_two_batches(x, at, y):
    halves = x.reshape(2, 350, 20), at[:2] // 2, jnp.stack([y, -y])
    return jax.vmap(lambda x, at, y: x.at[at].add(y))(*halves)


SHARED = {
    "rows": lambda x, at, y: x.at[at[0]].add(y),
    "the last one wins": lambda x, at, y: x.at[at[0]].set(y),
    "numbers": lambda x, at, y: x.ravel().at[at[0] * 19].add(y[:, 0]),
    "counts": lambda x, at, y: jnp.bincount(at.ravel() * 9, length=5000),
    "short rows": lambda x, at, y: x[:, :3].at[at[0]].multiply(y[:, :3]),
    "whole vectors": lambda x, at, y: jnp.tile(x[:, :16], 2).at[at[0]].add(jnp.tile(y[:, 4:], 2)),
    "part of each row": lambda x, at, y: x.at[at[0], 8:].max(y[:, 8:] * 2),
    "two indices": lambda x, at, y: x.at[at[0], at[1] // 35].add(y[:, 0]),
    "indices in a matrix": lambda x, at, y: x.at[at].add(jnp.stack([y, -y, y * y])),
    "weighted messages": lambda x, at, y: (x * 2).at[at[0]].add(x[at[1]] * y[:, :1] + x[0]),
    "of the array itself": lambda x, at, y: x.at[at[0]].add(x[at[1]]),
    "a batch": in_two_batches,
    "complex": lambda x, at, y: lax.complex(x, x).ravel().at[at[0] * 19].add(y[:, 0] * 1j),
    "narrow": lambda x, at, y: x.astype(BF16.numpy).at[at[0]].add(y.astype(BF16.numpy)),
    "in a loop": lambda x, at, y: lax.fori_loop(0, 3, lambda n, x: x.at[at[n]].add(y), x),
}


@pytest.mark.skipif(ON_GPU, reason="a GPU has no pool")
@pytest.mark.parametrize("case", SHARED)
def test_elements_get_their_updates_in_the_order_of_one_thread(case):
    (want,) = reference(module := module_of(SHARED[case], *ARGS, keep_unused=True), ARGS)
    target = slow_memory(16 if case == "a batch" else 5)
    binary = compile_module(module, target, Options(verify=True))
    assert is_shared(module)
    for (got,) in direct.run(binary, ARGS), reference(module, ARGS):
        np.testing.assert_array_equal(got, want)


def overlapping_windows(x, at, y):
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
    return lax.scatter_add(x.ravel(), at[0, :, None], y, numbers)


KEPT = {
    "windows overlap": overlapping_windows,
    "nothing collides": lambda x, at, y: x.at[at[0]].add(y, unique_indices=True),
    "the columns are shared already": lambda x, at, y: x.T.at[:, at[0]].add(y.T),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_scatters_are_kept(case):
    optimized(module := module_of(KEPT[case], *ARGS), slow_memory(16))
    assert not is_shared(module)


@pytest.mark.parametrize(
    "count, threads, shared", [(1 << 19, 16, True), (1 << 19, 2, False), (999, 16, False)]
)
def test_it_takes_many_updates_and_threads(count, threads, shared):
    args = np.zeros((50_000, 32), "f4"), np.zeros((1, count), "i4"), np.zeros((count, 32), "f4")
    module = module_of(SHARED["rows"], *args)
    kernels = optimized(module, dataclasses.replace(cpu_target(), threads=threads))
    assert is_shared(module) == shared
    texts = (kernels.text(kernels.number(x)) for x in module.entry.instructions if x.called)
    assert any("RunSchedule(owners=16)" in text for text in texts) == shared


def test_not_in_a_loop_whose_trips_are_shared():
    def mapped(x, at, y):
        return lax.map(lambda at: x.at[at].add(y).sum(0), jnp.tile(at, (9, 1)))

    optimized(module := module_of(mapped, *ARGS), slow_memory(16))
    assert any("tasks" in x.attrs for x in module.host_instructions()) and not is_shared(module)


@pytest.mark.skipif(ON_GPU, reason="a GPU has no pool")
@pytest.mark.parametrize("size", [900, 20_000])
def test_running_counts_need_no_sorting(size):
    module = module_of(lambda mask: jnp.nonzero(mask, size=size, fill_value=-1), TABLE.ravel() > 0)
    binary = compile_module(module, slow_memory(7), Options(verify=True))
    assert is_shared(module) and all(x.opcode != "bucket-rows" for x in module.instructions())
    for least in (-9, 0, 3, 9):
        (got,), want = direct.run(binary, [mask := TABLE.ravel() > least]), np.flatnonzero(mask)
        np.testing.assert_array_equal(got, np.r_[want, np.full(size, -1)][:size])
