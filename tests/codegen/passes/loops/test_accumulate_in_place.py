import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from tests.helpers import check_against_reference, module_of, optimized

RNG = np.random.default_rng(0)
TABLE, PLACES = RNG.integers(-3, 4, (60, 4)).astype("f4"), RNG.integers(-5, 65, (9, 6), np.int32)


def walks_whole_tables(function):
    check_against_reference(module_of(function, TABLE, PLACES, keep_unused=True), [TABLE, PLACES])
    optimized(module := module_of(function, TABLE, PLACES), cpu_target("avx2"))
    steps = [
        y for x in module.instructions() if x.opcode == "while" for y in x.called[1].instructions
    ]
    inside = [y for x in steps for c in x.called for y in c.instructions]
    assert inside
    return any(x.opcode in ("add", "copy") and x.dims == TABLE.shape for x in inside)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, at: table[at],
        lambda table, at: table[at[0]],
        lambda table, at: table[3:9, 1] * at,
        lambda table, at: 2 * table[at // 9] + table[at[::-1]] - table[at[1]],
        lambda table, at: lax.dynamic_slice(table, (at[0], at[1]), (3, 2)),
    ],
)
def test_the_gradient_of_a_lookup_in_a_loop_touches_only_its_rows(look_up):
    def loss(table, places):
        return lax.scan(lambda s, at: (s + look_up(table, at).sum(), None), 0.0, places)[0]

    assert not walks_whole_tables(jax.grad(loss))


def test_the_gradient_of_filling_an_array_from_its_earlier_rows():
    def loss(table, places):
        def step(n, rows):
            return rows.at[n].set(rows[n - 1] - rows[n - 2] + table[places[0, 0]])

        return (lax.fori_loop(0, 20, step, table) ** 2).sum()

    assert not walks_whole_tables(jax.grad(loss))


def test_a_dense_term_is_added_too():
    def loss(table, places):
        def step(s, at):
            return s + table[at].sum() + (table * at[0]).sum(), None

        return lax.scan(step, 0.0, places)[0]

    assert walks_whole_tables(jax.grad(loss))


@pytest.mark.parametrize("fill, method", [(1, "add"), (0, "max")])
def test_not_where_that_would_change_a_value(fill, method):
    def totals(table, places):
        def step(total, at):
            return total + getattr(jnp.full_like(table, fill).at[at], method)(table[:6]), None

        return lax.scan(step, table, places)[0]

    assert walks_whole_tables(totals)


def test_one_total_may_be_a_term_of_another():
    def totals(table, places):
        def step(state, at):
            first = state[0] + jnp.zeros_like(table).at[at].add(table[:6])
            return (
                first,
                state[1] + first + jnp.zeros_like(table).at[at // 2].add(first[:6]),
            ), None

        return lax.scan(step, (jnp.zeros_like(table),) * 2, places)[0]

    assert walks_whole_tables(totals)
