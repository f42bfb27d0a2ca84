import functools

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jax_kiln.codegen.passes.fuse.outline_grids import outline_grids
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from tests.helpers import apply_pass, check_unchanged, module_of

X = np.zeros(8, np.int32)


def outlined(kernel, clears_outputs=False, **options):
    inline_calls(module := module_of(pl.pallas_call(kernel, [X, X], **options), X))
    assert apply_pass(functools.partial(outline_grids, clears_outputs=clears_outputs), module)
    (fusion,) = (x for x in module.entry.instructions if x.opcode in ("fusion", "grid"))
    return fusion


def fill(x, first, second):
    first[...], second[:4] = x[...] + 1, x[4:]


def test_a_grid_becomes_a_fusion_that_updates_its_aliased_outputs():
    fusion = outlined(fill, input_output_aliases={0: 1})
    assert (fusion.opcode, fusion.name, fusion["aliases"]) == ("fusion", "fill", ((0, 0),))


def test_a_users_name_stays_text():
    assert outlined(fill, name='a"b\n@é').name.replace("_", "") == "ab"


def test_outputs_are_cleared_only_for_a_check_or_a_kernel_that_begins_by_reading_one():
    def accumulate(x, first, second):
        first[...] = jnp.maximum(first[...], x[...])

    assert outlined(fill)["aliases"] == ()
    assert outlined(fill, clears_outputs=True)["aliases"] == ((0, 0), (1, 1))
    assert outlined(accumulate)["aliases"] == ((0, 0), (1, 1))


def test_other_programs_do_not_change():
    check_unchanged(outline_grids, "x = f32[4] parameter(0)\nROOT y = f32[4] negate(x)")
