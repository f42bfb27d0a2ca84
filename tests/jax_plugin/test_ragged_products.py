import jax
import numpy as np
import pytest
from jax import lax

from tests.gpu.plans import integers


def with_gradients(x, matrices, sizes):
    result, pull_back = jax.vjp(lambda *args: lax.ragged_dot(*args, sizes), x, matrices)
    return result, *pull_back(result % 3)


@pytest.mark.parametrize(
    "sizes", [[64] * 8, [0, 0, 512, 0, 0, 0, 0, 0], [1, 33, 0, 200, 65, 0, 7, 3], [100] * 8]
)
def test_each_row_meets_its_own_groups_matrix(sizes):
    """Rows after the last group give zeros, and groups after the last row have none."""
    x, matrices = integers(3, 512, 20, dtype=np.float32), integers(3, 8, 20, 24, dtype=np.float32)
    member = (np.searchsorted(np.cumsum(sizes), np.arange(512), "right")[:, None] == range(8)) * 1.0
    result, of_x, of_matrices = jax.jit(with_gradients)(x, matrices, np.int32(sizes))
    np.testing.assert_array_equal(result, np.einsum("mg,mk,gkn->mn", member, x, matrices))
    weights = np.asarray(result) % 3
    np.testing.assert_array_equal(of_x, np.einsum("mg,mn,gkn->mk", member, weights, matrices))
    np.testing.assert_array_equal(of_matrices, np.einsum("mg,mk,mn->gkn", member, x, weights))


def test_the_work_does_not_grow_with_the_groups():
    args = (
        np.zeros((2048, 64), np.float32),
        np.zeros((16, 64, 64), np.float32),
        np.zeros(16, np.int32),
    )
    flops = jax.jit(with_gradients).lower(*args).compile().cost_analysis()["flops"]
    assert flops < 2 * 3 * (2 * 2048 * 64 * 64)


def test_a_batch_of_them_takes_the_general_rule():
    x, matrices = integers(3, 2, 9, 4), integers(3, 2, 2, 4, 5)
    result = jax.vmap(lax.ragged_dot)(x, matrices, np.int32([[9, 0], [0, 9]]))
    np.testing.assert_array_equal(result, x @ matrices[[0, 1], [0, 1]])


def test_bans_on_promotion_do_not_reach_the_tiles():
    x, matrices = integers(3, 256, 4, dtype=np.float32), integers(3, 8, 4, 5, dtype=np.float32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        result, *_ = jax.jit(with_gradients)(x, matrices, np.full(8, 32, np.int32))
    np.testing.assert_array_equal(result.reshape(8, 32, 5), x.reshape(8, 32, 4) @ matrices)
