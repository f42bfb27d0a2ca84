"""Batches of tiny matrices, each of whose rows is one vector."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.codegen.plans import plans_of
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_and_run, module_of, reference
from tests.oracle import assert_same

CASES = {
    "a product": (lambda x, y: x @ y, 3, "f4"),
    "by a transpose": (lambda x, y: x @ y.mT, 5, "f4"),
    "doubles": (lambda x, y: x.mT @ y - x, 6, "f8"),
    "integers": (lambda x, y: jnp.maximum(x @ y, 0), 7, "i4"),
    "rows of ten": (lambda x, y: x @ y, 10, "f4"),
    "a tropical product": (lambda x, y: (x[..., None] + y[:, None]).min(2), 5, "f4"),
}


def arguments(side, dtype):
    return list(np.random.default_rng(side).integers(-9, 9, (2, 1003, side, side)).astype(dtype))


def module_for(function, side, dtype):
    with jax.enable_x64():
        return module_of(function, *arguments(side, dtype))


def schedules(module):
    return [plan.schedule for plan in plans_of(module, "avx512")]


@pytest.mark.parametrize("run", [compile_and_run, run_interpreted])
@pytest.mark.parametrize("case", CASES)
def test_a_row_is_one_vector(case, run):
    _, side, dtype = CASES[case]
    (schedule,) = schedules(module_for(*CASES[case]))
    assert re.search(rf"vectorise\(\w+, {side}\)", schedule)
    module, args = module_for(*CASES[case]), arguments(side, dtype)
    expected = reference(module, args)
    assert_same(run(module, args), expected)


def test_a_product_of_row_major_matrices_stays_row_major():
    module = module_for(lambda x, y: x @ y @ x.mT, 6, "f4")
    assert re.findall(r"vectorise\(\w+, (\d+)\)", str(schedules(module))) == ["6", "6"]
    assert not any(x.shape.layout for x in module.entry.instructions)
