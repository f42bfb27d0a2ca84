import jax
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jax_kiln.codegen.cpu.target import cpu_target
from tests.helpers import module_of, optimized

MATRIX = np.eye(20, dtype="f") + np.tri(20, k=-1, dtype="f") / 9
VECTOR = np.arange(20, dtype="f")


def matrices_made_in_the_loop(function):
    optimized(module := module_of(function, MATRIX, VECTOR), cpu_target("avx2"))
    (loop,) = (x for x in module.entry.instructions if x.opcode == "while")
    return sum(x.opcode == "fusion" and x.dims == MATRIX.shape for x in loop.called[1].instructions)


def test_an_invariant_gets_its_layouts_before_the_loop():
    def solved(a, x):
        def step(_, x):
            return solve_triangular(a.T, solve_triangular(a, x, lower=True))

        return lax.fori_loop(0, 3, step, x)

    assert matrices_made_in_the_loop(solved) == 0
    expected = np.linalg.solve(np.linalg.matrix_power(MATRIX @ MATRIX.T, 3), VECTOR)
    np.testing.assert_allclose(jax.jit(solved)(MATRIX, VECTOR), expected, rtol=1e-3, atol=1e-4)


def test_a_matrix_that_changes_stays_inside():
    def solved(a, x):
        return lax.fori_loop(0, 3, lambda i, x: solve_triangular(a + i, x, lower=True), x)

    assert matrices_made_in_the_loop(solved) == 1
