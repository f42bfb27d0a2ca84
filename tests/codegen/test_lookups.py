"""Gathers from tables that fit in a few registers, and searches in them."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.cpu.backend import listing
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.loops.ir import Compute, walk
from tests.codegen.plans import planned, shaped
from tests.helpers import compile_and_run, lowered_for_cpu


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float64, np.complex64])
@pytest.mark.parametrize(
    "size, count",
    [
        (2, 5),
        (15, 40),
        (17, 9),
        (32, 100),
        (33, 70),
        (48, 99),
        (64, 999),
        (85, 999),
        (161, 2000),
        (256, 3000),
    ],
)
def test_every_entry_is_found(size, count, dtype):
    rng = np.random.default_rng(size)
    table = (rng.permutation(size) * (1 + 2j if dtype is np.complex64 else -3)).astype(dtype)
    places = rng.integers(0, size + 2, count, np.int32)
    module = lowered_for_cpu(lambda x, at: x.at[at].get(mode="clip"), table, places)
    (found,) = compile_and_run(module, [table, places])
    np.testing.assert_array_equal(found, table[places.clip(0, size - 1)])


@pytest.mark.parametrize("size, instruction", [(256, "vperm"), (257, "vgather")])
def test_avx512_permutes_a_small_table(size, instruction):
    args = shaped("float32", size), shaped("int32", 4096)
    _, programs = planned(lambda x, at: x[at], *args, cpu="avx512")
    code = listing("look_up", programs, cpu_target("avx512"))
    assert [each for each in ("vperm", "vgather") if each in code] == [instruction]


def test_searches_fill_their_vectors_whatever_the_last_dimension():
    _, programs = planned(jnp.searchsorted, shaped("float32", 500), shaped("float32", 300, 11))
    (search,) = (each for each in programs if each.locals)
    nests = (x for x in walk(search.body) if isinstance(x, Compute))
    assert max(block.size for x in nests for block in x.tiling.blocks) == 32
