import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.simplify.mask_updates import mask_updates
from jax_kiln.codegen.passes.simplify.simplify import simplify
from tests.helpers import apply_pass, module_of

ARGS = np.zeros((40, 3), "f"), np.zeros(3, "f"), np.int32(0), np.bool_(0)


def selects_left(function, *args):
    """Whether the pass changed anything, and how many selects of the whole array it left."""
    inline_calls(module := module_of(function, *args))
    simplify(module)
    is_changed, size = apply_pass(mask_updates, module), args[0].size
    return is_changed, sum(
        x.opcode == "select" and x.shape.size == size for x in module.instructions()
    )


MASKED = {
    "a scatter": lambda x, row, i, p: jnp.where(p, x.at[i].set(row), x),
    "the other way round": lambda x, row, i, p: jnp.where(p, x, x.at[i].add(row)),
    "a slice": lambda x, row, i, p: jnp.where(p, lax.dynamic_update_index_in_dim(x, row, i, 0), x),
    "two in a row": lambda x, row, i, p: jnp.where(p, x.at[i].set(row).at[i // 2].mul(row), x),
    "on both sides": lambda x, row, i, p: jnp.where(p, x.at[i].set(row), x.at[i - 1].add(row)),
    "unsigned": lambda x, row, i, p: jnp.where(p, x.at[i.astype("u4")].set(row), x),
}


@pytest.mark.parametrize("case", MASKED)
def test_a_choice_of_an_update_becomes_a_masked_update(case):
    assert selects_left(MASKED[case], *ARGS) == (True, 0)


def test_each_member_of_a_batch_has_its_own_mask():
    batch = [np.stack([x] * 5) for x in ARGS]
    assert selects_left(jax.vmap(MASKED["a scatter"]), *batch) == (True, 0)


KEPT = {
    "the update is needed too": lambda x, row, i, p: (y := x.at[i].set(row), jnp.where(p, y, x)),
    "the choice is for each row": lambda x, row, i, p: jnp.where(x[:, :1] > 0, x.at[i].set(row), x),
    "the other is another array": lambda x, row, i, p: jnp.where(p, x.at[i].set(row), -x),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_choices_stay(case):
    assert selects_left(KEPT[case], *ARGS) == (False, 1)
