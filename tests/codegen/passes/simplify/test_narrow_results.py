import jax.numpy as jnp
import numpy as np

from jax_kiln.codegen.cost.counts import count_fusion
from tests.gpu.plans import integers, launches, opcodes_in, run


def flops(function, *args):
    return sum(count_fusion(x).flops for x in launches(function, *args))


def test_only_the_used_part_of_a_product_is_computed():
    x, y = integers(9, 3, 20, 10), integers(9, 3, 10, 40)

    def part(x, y):
        return (x @ y)[1:, 2:12, 30:]

    assert flops(part, x, y) == 2 * 2 * 10 * 10 * 10
    np.testing.assert_array_equal(run(part, x, y)[0], part(x, y))


def test_a_product_with_another_user_stays_whole():
    x = integers(9, 10, 10)
    assert flops(lambda x: ((y := x @ x), y[:2]), x) == 2000


def test_the_start_of_a_sort_is_selected_and_stable():
    def first(x):
        return jnp.argsort(x)[:, :9]

    x = integers(50, 2, 5000)
    assert "radix-pass" not in opcodes_in(launches(first, x))
    np.testing.assert_array_equal(run(first, x)[0], np.argsort(x, stable=True)[:, :9])


def test_a_sort_whose_end_is_used_stays_whole():
    assert "radix-pass" in opcodes_in(launches(lambda x: jnp.sort(x)[-3:], integers(50, 5000)))
