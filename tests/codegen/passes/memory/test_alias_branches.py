import numpy as np
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from tests.codegen.passes.pipelines import copies_in
from tests.helpers import check_against_reference, module_of, optimized

ARGS = np.zeros((50, 3), "f"), np.zeros(3, "f"), np.int32(0)


def conditional_in(function):
    """Its aliases, and the copies in the whole program."""
    check_against_reference(module_of(function, *ARGS))
    optimized(module := module_of(function, *ARGS), cpu_target("avx2"))
    (conditional,) = (x for x in module.entry.instructions if x.opcode == "conditional")
    return conditional["aliases"], sum(map(copies_in, module.host_computations()))


def written(x, row, i):
    return lax.cond(i > 0, lambda: x.at[i].set(row), lambda: x)


def test_an_update_under_a_condition_copies_nothing():
    aliases, copies = conditional_in(lambda x, row, i: written(2 * x, row, i))
    assert len(aliases) == 1 and copies == 0


def test_an_array_that_is_needed_afterwards_is_copied_once():
    assert conditional_in(lambda x, row, i: (y := 2 * x, written(y, row, i)))[1] == 1


def test_branches_may_swap_what_they_pass_on():
    aliases, _ = conditional_in(
        lambda x, row, i: lax.cond(i > 0, lambda *y: y, lambda *y: y[::-1], -x, 2 * x)
    )
    assert len(aliases) == 2


def test_a_result_that_is_made_anew_takes_over_nothing():
    assert conditional_in(lambda x, row, i: lax.cond(i > 0, lambda: x[::-1], lambda: -x)) == ((), 0)
