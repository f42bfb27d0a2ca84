import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from tests.helpers import check_against_reference, module_of, optimized

X = np.zeros((9, 5000), "f4")


def scanned(x, **options):
    return lax.scan(lambda total, row: (total + row, total), x[0], x, **options)[1]


def filling(write, trips=9):
    def put(n, stack, x):
        place, row = write(n, stack, x[n])
        return lax.dynamic_update_index_in_dim(stack, row, place, 0, allow_negative_indices=False)

    return lambda x: lax.fori_loop(0, trips, lambda n, y: put(n, y, x), jnp.full_like(x, 7))


# Each with how many stacks it leaves unfilled.
CASES = {
    "a scan": (scanned, 1),
    "backwards": (lambda x: scanned(x, reverse=True), 1),
    "small": (lambda x: scanned(x[:, :3]), 1),
    "in a loop": (lambda x: lax.fori_loop(0, 3, lambda _, x: scanned(x), x), 1),
    "a batch": (lambda x: jax.vmap(scanned, 1)(x.reshape(9, 50, 100)), 1),
    "by hand": (filling(lambda n, stack, row: (n, row)), 1),
    "a row is left": (filling(lambda n, stack, row: (n, row), trips=8), 0),
    "rows are skipped": (filling(lambda n, stack, row: (n + 1, row)), 0),
    "part of each row": (filling(lambda n, stack, row: (n, row[1:])), 0),
    "it is read": (filling(lambda n, stack, row: (n, row + stack[-1])), 0),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_is_overwritten_whole_is_left_unfilled(case):
    function, count = CASES[case]
    optimized(module := module_of(function, X), cpu_target())
    assert sum(x.opcode == "allocate" for x in module.instructions()) == count
    check_against_reference(module_of(function, X))
