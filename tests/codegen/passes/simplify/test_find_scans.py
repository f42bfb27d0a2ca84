import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.gpu.plans import integers, launches, opcodes_in, run


def chain(x, y):
    """It does not commute."""
    return x[0] * y[0], y[0] * x[1] + y[1]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [16, 37, 600])
def test_the_tree_becomes_a_scan(length, reverse):
    def scan(*pair):
        return lax.associative_scan(chain, pair, reverse)

    pair = 2 * integers(9, length, 3) + 1, integers(99, length, 3)
    assert not {"concatenate"} & set(opcodes := opcodes_in(launches(scan, *pair)))
    assert "cumulative" in opcodes
    expected = list(zip(*pair, strict=True))[:: -1 if reverse else 1]
    for n in range(1, length):
        expected[n] = chain(expected[n - 1], expected[n])
    expected = np.array(expected[:: -1 if reverse else 1]).swapaxes(0, 1)
    np.testing.assert_array_equal(run(scan, *pair), expected)


def test_a_result_that_nothing_uses_is_not_stored():
    x = integers(9, 4, 64)
    (kernel,) = launches(lambda *pair: lax.associative_scan(chain, pair, axis=1)[1], x, x)
    assert kernel.shape.nbytes == x.nbytes


def test_zeros_have_the_sign_that_the_tree_gives_them():
    (result,) = run(lambda x: lax.associative_scan(lax.mul, x), np.float32([-0.0, 1, -1, 1] * 8))
    assert not np.signbit(result).any()


def test_a_tree_that_only_starts_like_a_scan_stays():
    def pairwise_sum(x):
        return x if len(x) == 1 else pairwise_sum(x[0:-1:2] + x[1::2])

    assert "cumulative" not in opcodes_in(launches(pairwise_sum, integers(9, 64)))


def test_a_function_of_whole_matrices_stays():
    steps = launches(lambda x: lax.associative_scan(jnp.matmul, x), integers(2, 16, 2, 2))
    assert "cumulative" not in opcodes_in(steps)
