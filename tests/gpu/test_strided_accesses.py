"""Loads and stores that are contiguous along no dimension of their tile."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.gpu import memory
from tests.gpu.plans import integers, run

STRIDED = {
    "every third column": lambda x: x[:, ::3] + x[:, 0, None],
    "every other row of a transpose": lambda x: x.T[::2] + x[:, 0],
    "a transpose in the first shape": lambda x: x.T.reshape(x.shape) + x[0],
    "columns backwards": lambda x: x[::2, ::-2].T - x[::2, 0],
    "chosen columns": lambda x: x[:, x[0] % 90] + x[0],
}


@pytest.mark.parametrize("takes_the_first", [False, True])
@pytest.mark.parametrize("name", STRIDED)
def test_each_element_comes_from_its_own_address(name, takes_the_first, monkeypatch):
    monkeypatch.setattr(memory, "_takes_the_first", lambda: takes_the_first)
    x = integers(1000, 400, 120)
    (got,) = run(lambda x: jnp.asarray(STRIDED[name](x)), x)
    np.testing.assert_array_equal(got, STRIDED[name](x))
