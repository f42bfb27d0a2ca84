import itertools

import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.expansions import linear_algebra
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import lowered_for_cpu, run_with_lanes

FLAGS = "left_side", "lower", "transpose_a", "unit_diagonal"


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(linear_algebra, "_FEWEST_STEPS", 0)


def check_solve(run, batch, n, columns, dtype, **flags):
    """By its backward error. What the solve must not read is NaN."""
    rng, is_left = np.random.default_rng(n), flags["left_side"]
    is_used = np.tri(n, k=-flags["unit_diagonal"], dtype=bool)
    is_used = is_used if flags["lower"] else is_used.T
    a = (rng.normal(size=(*batch, n, n)) / n + np.eye(n)).astype(dtype)
    rhs = rng.normal(size=(*batch, *(n, columns)[:: 1 if is_left else -1])).astype(dtype)
    args = [np.where(is_used, a, np.nan), rhs]
    module = lowered_for_cpu(lambda *args: lax.linalg.triangular_solve(*args, **flags), *args)
    (x,) = run(module, args)
    assert "custom-call" not in {each.opcode for each in module.instructions()}
    whole = np.where(is_used, a, np.eye(n) * flags["unit_diagonal"])
    whole = whole.swapaxes(-1, -2) if flags["transpose_a"] else whole
    error = np.abs((whole @ x if is_left else x @ whole) - rhs).max()
    assert error <= 4 * np.finfo(dtype).eps * np.abs(rhs).max()


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=4)))
@pytest.mark.parametrize("columns", [1, 21])
def test_every_form(values, columns):
    flags = dict(zip(FLAGS, values, strict=True))
    check_solve(lambda *args: run_with_lanes(*args, 8), (2,), 37, columns, np.float32, **flags)


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape",
    [
        ((), 8, 3),
        ((), 16, 6),
        ((3, 2), 25, 40),
        ((), 130, 300),
        ((), 8, 1),
        ((5,), 9, 2),
        ((), 130, 1),
    ],
)
def test_sizes(shape, dtype, lanes):
    flags = dict(zip(FLAGS, (True, True, False, False), strict=True))
    check_solve(lambda *args: run_with_lanes(*args, lanes), *shape, dtype, **flags)


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=4))[::3])
@pytest.mark.parametrize("columns", [1, 20])
def test_a_large_matrix_goes_by_halves(monkeypatch, values, columns):
    monkeypatch.setattr(linear_algebra, "_MOST_IN_ONE_KERNEL", 128)
    flags = dict(zip(FLAGS, values, strict=True))
    check_solve(lambda *args: run_with_lanes(*args, 8), (2,), 301, columns, np.float32, **flags)


@pytest.mark.parametrize("columns", [2, 9])
def test_its_loop_program(columns):
    flags = dict(zip(FLAGS, (True, False, False, False), strict=True))
    check_solve(
        lambda *x: run_interpreted(*x, cpu_target("avx2")), (), 19, columns, np.float32, **flags
    )


@pytest.mark.parametrize("columns", [1, 20])
def test_a_zero_pivot_spoils_only_the_rows_from_there_on(columns):
    a, rhs = np.tri(40, dtype=np.float32), np.tri(40, columns, dtype=np.float32).cumsum(0)
    a[29, 29] = 0
    module = lowered_for_cpu(
        lambda *args: lax.linalg.triangular_solve(*args, left_side=True, lower=True), a, rhs
    )
    (x,) = run_with_lanes(module, [a, rhs], 8)
    assert (x[:29] == np.tri(29, columns)).all() and not np.isfinite(x[29:]).any()


@pytest.mark.parametrize("columns", [1, 30])
def test_its_right_sides_may_be_a_short_sum(columns):
    parts = np.random.default_rng(0).integers(-9, 9, (3, 20, columns)).astype(np.float32)
    args = [np.tri(20, dtype=np.float32), parts.cumsum(1)]
    module = lowered_for_cpu(
        lambda a, x: lax.linalg.triangular_solve(a, x.sum(0), left_side=True, lower=True), *args
    )
    np.testing.assert_array_equal(run_with_lanes(module, args, 8)[0], parts.sum(0))


@pytest.mark.parametrize("trips, is_generated", [(3, False), (1000, True)])
def test_a_small_solve_is_worth_a_compile_only_in_a_long_loop(monkeypatch, trips, is_generated):
    monkeypatch.setattr(linear_algebra, "_FEWEST_STEPS", 1 << 19)

    def solve(a, x):
        def step(x):
            return lax.linalg.triangular_solve(a, x, left_side=True, lower=True)

        return lax.fori_loop(0, trips, lambda n, x: lax.cond(n < 2, step, lambda x: x, x), x)

    a, x = np.tri(30, dtype=np.float32), np.arange(30, dtype=np.float32)[:, None]
    module = lowered_for_cpu(solve, a, x)
    np.testing.assert_array_equal(run_with_lanes(module, [a, a @ a @ x], 8)[0], x)
    assert ("custom-call" in {each.opcode for each in module.instructions()}) != is_generated
