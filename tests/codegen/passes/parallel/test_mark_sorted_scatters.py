import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.parallel.mark_sorted_scatters import mark_sorted_scatters
from jax_kiln.codegen.passes.simplify.simplify import simplify
from tests.helpers import module_of

INDICES = {
    "a running count": (lambda x: jnp.cumsum(x > 0), True),
    "any running sum": (jnp.cumsum, False),
    "from the end": (lambda x: lax.cumsum((x > 0).astype("i4"), reverse=True), False),
    "a running product": (lambda x: jnp.cumprod(x > 0), False),
    "it may wrap": (lambda x: jnp.cumsum(x > 0, dtype="u1"), False),
    "narrowed": (lambda x: jnp.cumsum(x > 0).astype("u1"), False),
    "in rows": (lambda x: jnp.cumsum(x.reshape(2, -1) > 0, 1).ravel(), False),
    "some replaced": (lambda x: jnp.where((n := jnp.cumsum(x > 0)) < 5, 99, n), False),
}


@pytest.mark.parametrize("case", INDICES)
def test_only_running_counts_are_marked(case):
    indices, is_sorted = INDICES[case]
    module = module_of(lambda x: jnp.bincount(indices(x), length=600), np.zeros(600, np.int32))
    inline_calls(module)
    simplify(module)
    assert mark_sorted_scatters(module, dataclasses.replace(cpu_target(), threads=4)) == is_sorted
