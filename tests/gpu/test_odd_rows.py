import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.families.gpu import odd_rows
from tests.gpu.plans import integers, normal, run, schedules


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    monkeypatch.setattr(odd_rows, "_SHORTEST_ROW", 64)
    monkeypatch.setattr(odd_rows, "_FEWEST_ELEMENTS", 64)
    monkeypatch.setattr(odd_rows, "LONGEST_RESIDENT_ROW", 512)


EXACT = {
    "a map": lambda x: 2 * x + 1,
    "a bias": lambda x: x + x[0],
    "sums": lambda x: x.sum(-1, dtype=x.dtype),
    "one fold after another": lambda x: x - (x - x.max(-1, keepdims=True)).min(-1, keepdims=True),
    "results of rows too": lambda x: (x - (top := x.max(-1, keepdims=True)), top),
    "places": lambda x: x.argmax(-1),
}


@pytest.mark.parametrize("shape", [(9, 203), (3, 2501), (5, 1030)], ids=str)
@pytest.mark.parametrize(
    "name, dtype", [*zip(EXACT, [np.int8, np.int16, np.int32] * 2, strict=True)]
)
def test_each_element_counts_once(name, dtype, shape):
    x = integers(100, *shape, dtype=dtype)
    x[::2, 0], x[1::2, -1] = 120, 121  # The edges decide.
    assert "PeeledSchedule" in schedules(EXACT[name], x)
    for got, expected in zip(run(EXACT[name], x), jax.tree.leaves(EXACT[name](x)), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_softmax():
    x = normal(8, 301)
    assert "PeeledSchedule" in schedules(jax.nn.softmax, x)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(run(jax.nn.softmax, x)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("function, shape", [(jnp.transpose, (203, 99)), (jnp.negative, (8, 203))])
def test_what_gains_nothing_is_not_peeled(function, shape):
    assert "PeeledSchedule" not in schedules(function, normal(*shape))
