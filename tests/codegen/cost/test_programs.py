"""What a built kernel is priced at. Only the order of two prices is a fact about the code."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cost.programs import work_of
from jax_kiln.codegen.cost.timer import Timer
from jax_kiln.codegen.cpu.cores import core_of
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.host.program import launched_fusions
from jax_kiln.codegen.measurements import Measurements
from jax_kiln.protos import Calibration
from tests.helpers import module_of, optimized

TARGET = cpu_target("avx512")
X, INDICES = np.ones(1 << 16, "f"), np.zeros(1 << 16, "i")


def work(function, *args):
    """Of the program's longest kernel."""
    kernels = optimized(module := module_of(function, *args), TARGET)
    programs = (kernels.programs(kernels.number(x)) for x in launched_fusions(module))
    return max((work_of(each, TARGET) for each in programs), key=lambda each: each.cycles)


def test_each_vector_counts_once_and_a_wide_type_takes_two():
    assert work(jnp.add, X, X).instructions == len(X) / 16 * (2 + 1 + 1)
    narrow, wide = (work(jnp.add, x, x) for x in (np.ones(1 << 16, "i2"), INDICES))
    assert wide.instructions == 2 * narrow.instructions


def test_a_division_and_a_gather_take_longer_than_their_instructions_say():
    product, quotient = work(jnp.multiply, X, X), work(jnp.divide, X, X)
    assert quotient.instructions == product.instructions and quotient.cycles > 2 * product.cycles
    assert work(lambda x, at: x[at], X, INDICES).cycles >= len(X) * TARGET.core.gather_cycles


def test_work_that_is_the_same_along_a_row_is_done_once_for_it():
    rows = X.reshape(64, -1)
    hoisted = work(lambda x, y: x * jnp.sin(y)[:, None], rows, rows[:, 0])
    assert hoisted.cycles < work(lambda x, y: x * jnp.sin(y), rows, rows).cycles / 3


def test_a_step_waits_for_what_the_last_one_carries_and_for_nothing_else():
    def chain(x):
        for n in range(2, 10):
            x = x * x + n
        return x

    def cycles_for_each(step):
        return work(lambda xs: lax.scan(step, xs[0], xs), X).cycles / len(X)

    dependent = cycles_for_each(lambda total, x: (chain(total + x), None))
    independent = cycles_for_each(lambda total, x: (total + chain(x), None))
    assert round(dependent) == 17 * 3 and independent < dependent / 3


def test_a_product_is_near_its_peak_and_a_triangle_counts_as_half():
    side = 512
    a, peak = np.ones((side, side), "f"), side**3 / 16 * TARGET.core.multiply_add_cycles
    product = work(jnp.matmul, a, a)
    assert peak < product.product_cycles <= product.cycles < 1.4 * peak
    solve = work(lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True, lower=True), a, a)
    assert peak / 2 < solve.cycles < peak


@pytest.mark.parametrize("function", [jnp.sort, jnp.argsort, jnp.fft.fft])
def test_routines_grow_with_their_rows_and_a_little_with_their_length(function):
    few, many, long = (work(function, np.ones(x, "f")) for x in ((64, 64), (512, 64), (64, 512)))
    assert many.cycles == pytest.approx(8 * few.cycles) and 5 < long.cycles / few.cycles < 16


def test_passes_see_nominal_rates_and_a_calibration_replaces_only_what_it_has():
    zen = dataclasses.replace(TARGET, core=core_of("znver5", 16))
    built = Timer(zen, work_of=lambda fusion: None).target
    assert Timer(zen).target is zen
    assert built.matrix_flops_per_second == 64 * zen.core.cycles_per_second
    measured = Measurements(Calibration(operations_per_second=built.operations_per_second / 2))
    slower = dataclasses.replace(zen, measured=measured).at_own_rates
    assert slower.seconds_of(1e9) == pytest.approx(2 * built.seconds_of(1e9))
    assert slower.bandwidths == built.bandwidths
