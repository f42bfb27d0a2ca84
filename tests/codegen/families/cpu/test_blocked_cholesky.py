import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.expansions import lapack, panel_cholesky
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import lowered_for_cpu, run_with_lanes


def positive_definite(shape, dtype):
    root = np.random.default_rng(shape).normal(size=(*shape, shape[-1]))
    return (root @ root.swapaxes(-1, -2) + np.eye(shape[-1])).astype(dtype)


def lower(x):
    return jax.lax.linalg.cholesky(x, symmetrize_input=False)


def check_factor(factor, a):
    """By its backward error, which does not depend on the condition of `a`."""
    wide = factor.astype(np.float64)
    error = np.abs(wide @ wide.swapaxes(-1, -2) - a).max() / np.abs(a).max()
    assert error <= 4 * np.finfo(a.dtype).eps and not np.triu(factor, 1).any()
    assert (np.diagonal(factor, axis1=-2, axis2=-1) > 0).all()


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(16,), (3, 2, 17), (40, 33), (100,)])
def test_factors_come_from_the_lower_triangle_alone(shape, dtype, lanes):
    a = positive_definite(shape, dtype)
    given = np.where(np.tri(shape[-1], dtype=bool), a, np.nan)
    (factor,) = run_with_lanes(module := lowered_for_cpu(lower, given), [given], lanes)
    check_factor(factor, a)
    assert "custom-call" not in {x.opcode for x in module.instructions()}


def test_an_upper_factor_and_its_loop_program():
    a = positive_definite((2, 19), np.float32)
    (factor,) = run_interpreted(
        lowered_for_cpu(jax.scipy.linalg.cholesky, a), [a], cpu_target("avx2")
    )
    check_factor(factor.swapaxes(-1, -2), a)


@pytest.mark.parametrize("place", [(0, 0), (7, 7), (8, 8), (36, 36), (20, 3), (36, 35)])
@pytest.mark.parametrize("value", [np.nan, -1e6])
def test_a_matrix_that_fails_is_nan_throughout_and_spares_its_neighbours(place, value):
    a = positive_definite((3, 37), np.float32)
    a[1][place] = value
    factor = np.asarray(jax.jit(lower)(a))
    assert np.isnan(factor[1][np.tri(37, dtype=bool)]).all()
    check_factor(factor[::2], a[::2])


def test_a_singular_matrix_fails_and_squares_have_exact_roots():
    assert np.isnan(jnp.linalg.cholesky(np.ones((20, 20), np.float32))[-1]).all()
    roots = np.arange(1, 50, dtype=np.float32)
    np.testing.assert_array_equal(jnp.linalg.cholesky(np.diag(roots**2)), np.diag(roots))


def test_its_matrix_may_be_a_short_sum():
    parts = positive_definite((3, 20), np.float32)
    check_factor(np.asarray(jax.jit(lambda x: lower(x.sum(0)))(parts)), parts.sum(0))


@pytest.mark.parametrize("shape, dtype", [((70,), np.float32), ((2, 225), np.float64)])
def test_a_large_matrix_goes_by_panels(monkeypatch, shape, dtype):
    monkeypatch.setattr(lapack, "_suits_cpu", lambda rows: True)
    monkeypatch.setattr(panel_cholesky, "WIDEST_PANEL", 64)
    a = positive_definite(shape, dtype)
    given = np.where(np.tri(shape[-1], dtype=bool), a, np.nan)
    (factor,) = run_with_lanes(module := lowered_for_cpu(lower, given), [given], 8)
    check_factor(factor, a)
    assert "dot" in {x.opcode for x in module.instructions()}
    given[..., 40, 3] = 1e6
    (factor,) = run_with_lanes(lowered_for_cpu(lower, given), [given], 8)
    assert np.isnan(factor[..., 0, 0]).all()
