import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.helpers import ON_GPU, compile_module, module_of, opcodes, optimized

A, B = np.random.default_rng(0).normal(size=(2, 600, 600)).astype(np.float32)


def on(threads):
    return dataclasses.replace(cpu_target("avx2"), threads=threads, fork_seconds=0)


def is_fused(module, opcode):
    fusions = (opcodes(x.called[0]) for x in module.entry.instructions if x.opcode == "fusion")
    return any({"dot", opcode} <= set(each) for each in fusions)


CASES = {
    "one factor": lambda a, b: jnp.exp(a) @ b,
    "both, with one transposed": lambda a, b: jnp.exp(a) @ jnp.exp(b).T + 1,
    "with itself": lambda a, b: (x := jnp.exp(a)).T @ x * b,
}


@pytest.mark.skipif(ON_GPU, reason="a GPU has no pool")
@pytest.mark.parametrize("case", CASES)
def test_many_threads_compute_a_factor_once_and_get_the_same_bits(case):
    results = []
    for threads in (2, 128):
        module = module_of(CASES[case], A, B)
        binary = compile_module(module, on(threads), Options(verify=True, fusion="always"))
        assert is_fused(module, "exponential") == (threads == 2)
        results += direct.run(binary, [A, B])
    np.testing.assert_array_equal(*results)


def test_a_cheap_factor_is_still_computed_while_it_is_packed():
    optimized(module := module_of(lambda a, b: -a @ b, A, B), on(64))
    assert is_fused(module, "negate")
