"""Factorisations on a GPU, against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from jax_kiln.codegen.expansions import blocked_matrices
from jax_kiln.codegen.passes.expand.expand_ops import expand_ops
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from tests.gpu.plans import H100, launches, module_for_gpu, normal, opcodes_in, run
from tests.helpers import reference


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that small matrices take every path."""
    for name, size in {"_TILE": 8, "_LARGEST_LOOP": 24, "_PANEL_BYTES": 512}.items():
        monkeypatch.setattr(blocked_matrices, name, size)


def positive_definite(n):
    root = normal(2, n, n)
    return root @ root.mT / n + np.eye(n, dtype=np.float32)


@pytest.mark.parametrize("n", [8, 19, 37])
def test_cholesky_reads_one_triangle(n):
    a = positive_definite(n)
    given = np.where(np.tri(n, dtype=bool), a, np.nan)
    (factor,) = run(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), given)
    np.testing.assert_allclose(factor, np.linalg.cholesky(a), atol=1e-5)


def test_only_a_matrix_that_is_not_positive_definite_gives_nan():
    a = positive_definite(19)
    a[1, 18, 18] = -1
    good, bad = run(jnp.linalg.cholesky, a)[0]
    assert np.isfinite(good).all() and np.isnan(bad[np.tril_indices(19)]).all()


@pytest.mark.parametrize(
    "n, count, flags",
    [(8, 1, "left_side lower"), (19, 35, "left_side unit_diagonal"), (37, 3, "lower transpose_a")],
)
def test_triangular_solve(n, count, flags):
    options = dict.fromkeys(flags.split(), True)
    a, rhs = positive_definite(n), normal(2, n, count) if "left" in flags else normal(2, count, n)
    (x,) = run(lambda *args: lax.linalg.triangular_solve(*args, **options), a, rhs)
    a = np.tril(a) if "lower" in flags else np.triu(a)
    a = np.where(np.eye(n), 1, a) if "unit" in flags else a.mT if "transpose" in flags else a
    np.testing.assert_allclose(a @ x if "left" in flags else x @ a, rhs, atol=1e-4)


@pytest.mark.parametrize("m, n", [(9, 7), (7, 13), (21, 21), (30, 18)])
def test_lu_chooses_lapacks_pivots(m, n):
    a = normal(2, m, n)
    a[1, :, 2] = 0
    for matrix, factors, pivots, order in zip(a, *run(lax.linalg.lu, a), strict=True):
        expected, swaps, _ = scipy.linalg.lapack.sgetrf(matrix)
        np.testing.assert_array_equal(pivots, swaps)
        np.testing.assert_allclose(factors, expected, atol=1e-4)
        lower, upper = np.tril(factors, -1)[:, :m] + np.eye(m, min(m, n)), np.triu(factors)[:n]
        np.testing.assert_allclose(lower @ upper, matrix[order], atol=1e-4)


@pytest.mark.parametrize("m, n, scale", [(9, 7, 1e30), (5, 13, 1), (21, 21, 1), (30, 1, 1e-30)])
def test_qr_has_lapacks_signs(m, n, scale):
    a = normal(2, m, n)
    a[1, 1:, 0] = 0
    q, r = run(lambda a: jnp.linalg.qr(a, "complete"), a * np.float32(scale))
    expected = np.linalg.qr(a, "complete")
    np.testing.assert_allclose(r / scale, expected.R, atol=1e-4)
    np.testing.assert_allclose(q, expected.Q, atol=1e-4)


def test_qr_takes_a_negative_zero_for_negative():
    a = normal(2, 9, 7)
    a[:, 0, 0] = 0.0, -0.0
    np.testing.assert_allclose(run(jnp.linalg.qr, a)[1], np.linalg.qr(a).R, atol=1e-4)


def test_nan_below_the_diagonal_is_no_pivot():
    a = normal(2, 9, 7)
    a[0, 5, 0] = np.nan
    assert (run(lax.linalg.lu, a)[1][:, 0] == np.nanargmax(abs(a[..., 0]), 1)).all()


@pytest.mark.parametrize(
    "function", [jnp.linalg.qr, jnp.linalg.cholesky, jnp.linalg.inv, jnp.linalg.slogdet]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nothing_is_left_for_the_host(function, dtype):
    with jax.enable_x64():
        opcodes = opcodes_in(launches(function, jax.ShapeDtypeStruct((3, 30, 30), dtype)))
    assert "eliminate" in opcodes and "custom-call" not in opcodes


def test_the_reference_agrees():
    a, rhs = positive_definite(19), normal(2, 19, 3)
    module = module_for_gpu(lambda a, b: (jnp.linalg.cholesky(a), jnp.linalg.solve(a, b)), a, rhs)
    inline_calls(module)
    assert expand_ops(module, H100)
    factor, x = reference(module, [a, rhs])
    np.testing.assert_allclose(factor @ factor.mT, a, atol=1e-5)
    np.testing.assert_allclose(a @ x, rhs, atol=1e-5)
    inline_calls(module := module_for_gpu(jnp.linalg.qr, a))
    assert expand_ops(module, H100)
    np.testing.assert_allclose(np.matmul(*reference(module, [a])), a, atol=1e-5)
