"""Generated factorisations, beside LAPACK's own through SciPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.codegen.passes.expand.expand_ops import expand_ops
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from tests.helpers import compile_and_run, module_of, optimized, reference

BATCHES = [(), (3,), (5, 9)]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def calls_lapack(function, *args):
    optimized(module := module_of(function, *args), cpu_target("avx2"))
    return any(x.opcode == "custom-call" for x in module.instructions())


def generated(function, *args):
    with jax.enable_x64(True):
        assert not calls_lapack(function, *args)
        return jax.tree.map(np.asarray, jax.jit(function)(*args))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("batch, n", [((), 1), ((), 6), ((3,), 2), ((5, 9), 9)])
def test_cholesky(batch, n, dtype):
    a = normal(*batch, n, n)
    a = (a @ a.mT + n * np.eye(n)).astype(dtype)
    got = generated(functools.partial(lax.linalg.cholesky, symmetrize_input=False), np.tril(a))
    np.testing.assert_allclose(got, np.linalg.cholesky(a), 0, 30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("corner", [-1.0, 1.0, 0.0])
def test_only_a_matrix_that_is_not_positive_definite_gives_nan(corner):
    a = np.tile([[1.0, 1], [1, 2]], (40, 1, 1))
    a[7, 1, 1] = corner
    got = generated(jnp.linalg.cholesky, a)
    np.testing.assert_array_equal(got[7], [[np.nan, 0], [np.nan, np.nan]])
    assert (np.delete(got, 7, 0) == [[1, 0], [1, 1]]).all()


@pytest.mark.parametrize("batch, n", [(1, 3), (3, 9), (40, 9)])
@pytest.mark.parametrize("row, column", [(0, 0), (-1, -1), (-1, 1)])
def test_cholesky_with_nan_fails_as_a_whole_in_any_batch(batch, n, row, column):
    a = np.tile(4 * np.eye(n, dtype="f"), (batch, 1, 1))
    a[0, row, column] = a[0, column, row] = np.nan
    got = np.asarray(jnp.linalg.cholesky(a))
    np.testing.assert_array_equal(got[0], np.where(np.tri(n), np.nan, 0))
    assert (got[1:] == 2 * np.eye(n)).all()


def check_lu(a):
    factors, pivots, _ = generated(lax.linalg.lu, a)
    for index in np.ndindex(a.shape[:-2]):
        want, order, _ = scipy.linalg.lapack.dgetrf(a[index])
        np.testing.assert_array_equal(pivots[index], order)
        np.testing.assert_allclose(factors[index], want, 1e-12, 1e-12)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 5), (5, 3)])
def test_lu(batch, shape):
    check_lu(normal(*batch, *shape))


def test_lu_of_singular_matrices_and_of_ties():
    check_lu(np.random.default_rng(0).integers(-1, 2, (300, 3, 3)).astype(float))


def test_a_pivot_of_zero_has_the_same_sign_in_any_batch():
    a = np.tile(-np.diag(np.float32([1, 2, 3, 4, 5, 0])), (40, 1, 1))
    many, few = (np.asarray(lax.linalg.lu(each)[0])[0, 5, 5] for each in (a, a[:2]))
    assert many == few == 0 and np.signbit(many) == np.signbit(few)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
@pytest.mark.parametrize("batch", [(), (5, 9)])
def test_triangular_solve(batch, flags):
    is_left, is_lower, is_transposed, is_unit = flags
    a, rhs = normal(*batch, 4, 4) + 5 * np.eye(4), normal(*batch, *[4, 3][:: 2 * is_left - 1])
    solve = functools.partial(
        lax.linalg.triangular_solve,
        left_side=is_left,
        lower=is_lower,
        transpose_a=is_transposed,
        unit_diagonal=is_unit,
    )
    x, a = generated(solve, a, rhs), np.tril(a) if is_lower else np.triu(a)
    a = np.where(np.eye(4), 1, a) if is_unit else a
    a = a.mT if is_transposed else a
    np.testing.assert_allclose(a @ x if is_left else x @ a, rhs, 0, 1e-12)


@pytest.mark.parametrize("mode", ["reduced", "complete"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (3, 3, 2), (40, 2, 5), (5, 9, 6, 6)])
def test_qr_has_lapacks_signs(shape, mode):
    a = normal(*shape)
    got = generated(functools.partial(jnp.linalg.qr, mode=mode), a)
    for ours, theirs in zip(got, np.linalg.qr(a, mode), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-12)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_qr_of_singular_tiny_and_huge_matrices(scale):
    a = np.random.default_rng(0).integers(-1, 2, (300, 3, 3)).astype("f")
    q, r = generated(jnp.linalg.qr, a * np.float32(scale))
    np.testing.assert_allclose(q @ (r / scale), a, 0, 2e-6)
    np.testing.assert_allclose(q @ q.mT, np.broadcast_to(np.eye(3), a.shape), 0, 2e-6)
    assert not np.tril(r, -1).any()


@pytest.mark.parametrize("flaw", [np.nan, np.inf, -0.0])
def test_qr_spreads_nan_and_signs_zeros_as_lapack_does(flaw):
    rng = np.random.default_rng(0)
    a = (normal(200, 4, 4) * (rng.random((200, 4, 4)) < 0.3) / 4 + 3 * np.eye(4))[:, [2, 1, 0, 3]]
    a[np.arange(200), rng.integers(0, 4, 200), rng.choice([0, 3], 200)] = flaw
    a[:, 2, 0] += 3 * (flaw == 0)
    a[:, 3, 3] += 3 * (flaw == 0)
    for ours, theirs in zip(generated(jnp.linalg.qr, a), np.linalg.qr(a), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-12)


def hard_symmetric(n):
    """Of full and low rank, with repeated and with graded eigenvalues, and diagonal already."""
    turns, values = np.linalg.qr(normal(300, n, n))[0], normal(300, 1, n)
    values[:50, :, 1:], values[50:100] = 0, values[50:100].round()
    values[100:150] *= 1e-5 ** np.arange(n)
    turns[150:160], values[160] = np.eye(n), 0
    return turns * values @ turns.mT


@pytest.mark.parametrize(
    "n, dtype, scale, side",
    [(2, "f4", 1, "L"), (3, "f4", 1e-25, "U"), (3, "f4", 1e37, "L"), (5, "f8", 1, "U")],
)
def test_eigh_of_many_matrices(n, dtype, scale, side):
    a = hard_symmetric(n)
    given = ((np.tril if side == "L" else np.triu)(a) * scale).astype(dtype)
    eigh = functools.partial(jnp.linalg.eigh, UPLO=side, symmetrize_input=False)
    with jax.enable_x64(True):
        w, v = map(np.asarray, eigh(given))
        alone = np.asarray(jax.jit(lambda a: eigh(a)[0])(given))
    check = functools.partial(np.testing.assert_allclose, rtol=0, atol=30 * np.finfo(dtype).eps)
    check(w / scale, np.linalg.eigvalsh(a))
    check(alone / scale, np.linalg.eigvalsh(a))
    check(v * (w / scale)[:, None] @ v.mT, a)
    check(v @ v.mT, np.broadcast_to(np.eye(n), a.shape))


@pytest.mark.parametrize("function", [jnp.linalg.eigh, jnp.linalg.eigvalsh])
def test_a_matrix_that_is_not_finite_gives_the_same_in_any_batch_and_changes_no_other(function):
    a = hard_symmetric(3).astype("f")
    clean, flawed = function(a), [7, 9, 150]
    a[7, 1, 0], a[9, 2, 2], a[150, 2, 2] = np.nan, np.inf, np.nan
    results = map(jax.tree.leaves, (function(a), function(a[flawed]), clean))
    for got, alone, want in zip(*results, strict=True):
        np.testing.assert_array_equal(np.asarray(got)[flawed], alone)
        np.testing.assert_allclose(*(np.delete(x, flawed, 0) for x in (got, want)), 0, 1e-5)
    assert np.isnan(jax.tree.leaves(function(a))[0]).any(1)[np.array(flawed)].all()


@pytest.mark.parametrize("n", [2, 3, 6])
def test_eigenvectors_do_not_depend_on_the_size_of_the_batch(n):
    a = hard_symmetric(n).astype("f")
    np.testing.assert_allclose(jnp.linalg.eigh(a)[1][:99], jnp.linalg.eigh(a[:99])[1], 0, 1e-5)


@pytest.mark.parametrize(
    "function, count, is_on_gpu, is_generated",
    [
        (jnp.linalg.eigh, 300, False, False),
        (jnp.linalg.eigvalsh, 100, False, False),
        (jnp.linalg.eigvalsh, 300, False, True),
        (jnp.linalg.eigh, 1, True, True),
    ],
)
def test_jacobis_method_is_used_only_where_its_signs_cannot_tell(
    function, count, is_on_gpu, is_generated
):
    module = module_of(function, np.zeros((count, 3, 3), "f"))
    optimized(module, gpu_target("sm_90") if is_on_gpu else cpu_target("avx2"))
    assert any(x.opcode == "map-columns" for x in module.instructions()) == is_generated


def test_the_expansion_compiles_to_what_it_means():
    a = (normal(40, 3, 3) + 4 * np.eye(3)).astype("f")
    module = module_of(lambda a: lax.linalg.lu(a)[:2], a)
    inline_calls(module)
    expand_ops(module, cpu_target())
    for want, got in zip(reference(module, [a]), compile_and_run(module, [a]), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("shape, dtype", [((2, 513, 513), "f4"), ((9, 9), "f4"), ((2, 2), "c8")])
def test_large_and_complex_matrices_stay_with_lapack(shape, dtype):
    assert calls_lapack(jnp.linalg.cholesky, np.zeros(shape, dtype))


def test_a_call_with_rows_in_the_place_of_columns_factorises_the_transpose():
    a = np.array([[1, 2], [3, 4]], np.float32)
    lax.linalg.lu(a)  # JAX loads LAPACK when it first lowers a call.
    shapes = a, jax.ShapeDtypeStruct((2,), np.int32), jax.ShapeDtypeStruct((), np.int32)
    factors, _, _ = jax.ffi.ffi_call("lapack_sgetrf_ffi", shapes)(a)
    np.testing.assert_array_equal(factors, [[2, 0.5], [4, 1]])
