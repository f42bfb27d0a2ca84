import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_and_run, module_of, optimized, reference
from tests.oracle import assert_same, random_arguments


def module_for(function, rows, length, dtype="f4"):
    args = np.zeros((rows, length), dtype), np.zeros(length, dtype)
    with jax.enable_x64():
        return module_of(function, *args, keep_unused=True)


def is_flattened(module):
    kernels = optimized(module, cpu_target("avx512"))
    fusions = (x for x in module.host_instructions() if x.opcode == "fusion")
    return any("ShortRow" in y.schedule for x in fusions for y in kernels.plans(kernels.number(x)))


CASES = {
    "a bias": (lambda x, b: x * b + 1, 4000, 5),
    "rows left over": (lambda x, b: jnp.maximum(x, -b), 1709, 10),
    "a mask of columns": (lambda x, b: jnp.where(jnp.arange(7) % 3 > 0, x, b), 3001, 7),
    "two results": (lambda x, b: (x - b, x > b), 6000, 3),
    "bytes": (lambda x, b: x ^ b[::-1], 5555, 3, "u1"),
    "doubles": (lambda x, b: x / (b * b), 1500, 11, "f8"),
    "narrow floats": (lambda x, b: x * b, 1000, 21, jnp.bfloat16),
    "in place": (lambda x, b: jax.lax.optimization_barrier(x * b) + b, 3333, 9),
    "an update": (lambda x, b: jax.lax.dynamic_update_slice(x, x[3:] * b, (3, 0)), 3333, 9),
    "added on": (lambda x, b: x.at[3:].add(b), 1900, 9),
    "later rows": (lambda x, b: x[1:] - x[:-1] * b, 3333, 6),
}


@pytest.mark.parametrize("run", [compile_and_run, run_interpreted])
@pytest.mark.parametrize("case", CASES)
def test_a_block_of_rows_is_one_long_row(case, run):
    assert is_flattened(module_for(*CASES[case]))
    args = random_arguments(module := module_for(*CASES[case]))
    expected = reference(module, args)
    assert_same(run(module, args), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, b: x * b + x[:, :1],
        lambda x, b: x * b + jnp.arange(4000.0, dtype="f4")[:, None],
        lambda x, b: x[:, ::-1] * b,
        lambda x, b: x[::2] * b,
        lambda x, b: x * b / x.sum(1, keepdims=True),
    ],
    ids=["a column", "the row's number", "reversed", "strided", "a sum"],
)
def test_work_that_needs_to_know_its_row_does_not(function):
    assert not is_flattened(module_for(function, 4000, 10))
