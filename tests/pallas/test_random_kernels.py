import pytest

from tests.pallas.random_kernels import check_seed


@pytest.mark.parametrize("seed", range(8))
def test_a_random_kernel_agrees_with_the_interpreter(seed):
    check_seed(seed)
