"""Scatters with many updates of few places, which a CPU does in parts."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.expansions import partial_scatters
from jax_kiln.codegen.loops.counting import task_count
from tests.helpers import compile_and_run, module_of, optimized

UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum, "multiply": np.multiply}


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(partial_scatters, "_FEWEST_UPDATES", 16)
    monkeypatch.setattr(partial_scatters, "_UPDATES_PER_PLACE", 1)


def scatter_shapes(function, *args):
    optimized(module := module_of(function, *args), cpu_target())
    fused = (y for x in module.host_instructions() for c in x.called for y in c.instructions)
    return [x.dims for x in fused if x.opcode == "scatter"]


@pytest.mark.parametrize("method", UFUNCS)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("batch, row", [((1001,), ()), ((3, 333), (2,))])
def test_each_update_counts_once(short_parts, method, dtype, batch, row):
    rng = np.random.default_rng(0)
    x, at = np.full((7, *row), 2, dtype), rng.integers(0, 9, batch, np.int32)
    updates = rng.choice([1, 3], (*batch, *row), p=[0.98, 0.02]).astype(dtype)

    def scatter(x, at, updates):
        return getattr(x.at[at], method)(updates, mode="drop")

    expected = x.copy()
    UFUNCS[method].at(expected, at[at < 7], updates[at < 7])
    (result,) = compile_and_run(module_of(scatter, x, at, updates), [x, at, updates])
    np.testing.assert_array_equal(result, expected)
    assert x.shape in [dims[1:] for dims in scatter_shapes(scatter, x, at, updates)]


def test_windows_may_come_first_and_overlap(short_parts):
    rng = np.random.default_rng(1)
    at, updates = rng.integers(-1, 8, (301, 1), np.int32), rng.integers(0, 9, (3, 301), np.int32)

    def scatter(at, updates):
        numbers = lax.ScatterDimensionNumbers((0,), (), (0,))
        return lax.scatter_add(jnp.zeros(9, jnp.int32), at, updates, numbers)

    expected = np.zeros(9, np.int32)
    for (start,), window in zip(at, updates.T, strict=True):
        expected[start : start + 3] += window if 0 <= start <= 6 else 0
    (result,) = compile_and_run(module_of(scatter, at, updates), [at, updates])
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("bins, copies", [(4096, (16,)), (1 << 18, (2,)), (1 << 19, ())])
def test_only_a_small_array_is_worth_copies(bins, copies):
    at, weights = np.zeros(1 << 20, np.int32), np.zeros(1 << 20, np.float32)
    assert scatter_shapes(lambda at, w: jnp.zeros(bins).at[at].add(w), at, weights) == [
        (*copies, bins)
    ]


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
def test_the_parts_go_to_threads_and_not_to_lanes(cpu):
    module = module_of(lambda at: jnp.bincount(at, length=77), np.zeros(1_000_000, np.int32))
    kernels = optimized(module, dataclasses.replace(cpu_target(cpu), threads=16))
    (scatter,) = (x for x in module.entry.instructions if x.name.startswith("scatter"))
    assert task_count(*kernels.programs(kernels.number(scatter))) == 16
