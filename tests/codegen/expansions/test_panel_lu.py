import jax
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from jax_kiln.codegen.expansions import lapack


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(lapack, "_suits_panels", lambda rows, columns: rows == columns > 64)


def by_panels(a):
    compiled = jax.jit(lambda a: lax.linalg.lu(a)).lower(a).compile()
    assert compiled.as_text().count("getrf") > 1
    return map(np.asarray, compiled(a))


@pytest.mark.parametrize("shape", [(65, 65), (96, 96), (2, 3, 229, 229)])
def test_it_has_lapacks_pivots_and_factors(shape):
    a = np.random.default_rng(shape).normal(size=shape)
    with jax.enable_x64(True):
        factors, pivots, _ = by_panels(a)
    for place in np.ndindex(shape[:-2]):
        wanted, swaps = scipy.linalg.lu_factor(a[place])
        np.testing.assert_array_equal(pivots[place], swaps)
        np.testing.assert_allclose(factors[place], wanted, atol=1e-11)


def test_a_singular_matrix_has_finite_factors():
    a = np.random.default_rng(0).normal(size=(100, 100)).astype(np.float32)
    a[:, [5, 70]] = 0
    factors, _, order = by_panels(a)
    assert list(np.flatnonzero(np.diagonal(factors) == 0)) == [5, 70]
    product = (np.tril(factors, -1) + np.eye(100)) @ np.triu(factors)
    np.testing.assert_allclose(product, a[order], atol=2e-5)


def test_nan_leaves_the_other_matrices_and_a_permutation():
    a = np.random.default_rng(0).normal(size=(2, 100, 100)).astype(np.float32)
    a[0, 40, 3] = np.nan
    factors, _, order = by_panels(a)
    assert np.isnan(factors[0]).any() and np.isfinite(factors[1]).all()
    np.testing.assert_array_equal(np.sort(order), [np.arange(100)] * 2)
