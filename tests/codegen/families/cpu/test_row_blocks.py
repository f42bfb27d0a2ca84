import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jax_kiln.codegen.cpu import backend
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.llvm.writer import Unit
from tests.codegen.plans import plans_of
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import compile_and_run, module_of, optimized, reference
from tests.oracle import assert_same


def schedules(module):
    return " ".join(plan.schedule for plan in plans_of(module, "avx2"))


def numbers(rows, length, dtype="i4"):
    return np.random.default_rng(rows).integers(-9, 9, (rows, length)).astype(dtype)


def centred(x):
    return x - x.max(1, keepdims=True)


CASES = {
    "one total": (centred, 4096, 8),
    "rows left over": (centred, 3333, 10),
    "two stages": (lambda x: (y := centred(x)) * (y * y).sum(1, keepdims=True), 2001, 17),
    "totals too": (lambda x: (x + (total := x.sum(1))[:, None], total), 900, 40),
    "a test of each row": (lambda x: jnp.where((x > 7).any(1, keepdims=True), x, 0), 3000, 12),
    "the place of the largest": (lambda x: x * (x.argmax(1)[:, None] == np.arange(9)), 4100, 9),
    "a bias": (lambda x: centred(x + np.arange(24, dtype="i4")), 1400, 24),
}


@pytest.mark.parametrize("run", [compile_and_run, run_interpreted])
@pytest.mark.parametrize("case", CASES)
def test_a_block_of_rows_goes_through_each_reduction_together(case, run):
    function, *shape = CASES[case]
    x = numbers(*shape)
    assert "RowBlock" in schedules(module_of(function, x))
    expected = reference(module := module_of(function, x), [x])
    assert_same(run(module, [x]), expected)


@pytest.mark.parametrize("shape", [(3301, 10), (20_001, 21), (577, 60)])
def test_a_softmax_in_place(shape):
    x = numbers(*shape, "f4")
    got = jax.jit(jax.nn.softmax, donate_argnums=0)(jnp.array(x))
    np.testing.assert_allclose(got, special.softmax(x.astype("f8"), 1), rtol=1e-6)


@pytest.mark.parametrize("shape", [(4096, 10), (8, 1000)])
def test_a_softmax_takes_each_exponential_once(shape):
    target, module = cpu_target("avx512"), module_of(jax.nn.softmax, numbers(*shape, "f4"))
    backend.emit_unit(unit := Unit(), module, optimized(module, target), target)
    text = unit.text(unit.functions.values())
    lanes = 16 * text.count("call <16 x float> @llvm.x86.avx512.mask.scalef")
    widest = max(n for n in (8, 16, 32, 64) if f"@llvm.fma.v{n}f32" in text)
    assert lanes == max(widest, 16)


@pytest.mark.parametrize("shape", [(100, 40), (100, 1000), (20_000, 4)])
def test_other_rows_are_left_alone(shape):
    assert "RowBlock" not in schedules(module_of(centred, numbers(*shape)))
