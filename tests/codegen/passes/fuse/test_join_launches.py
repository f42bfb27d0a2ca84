import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.analysis.dataflow import joined_in
from jax_kiln.codegen.cpu.target import cpu_target
from tests.gpu.plans import H100, integers, launches, module_for_gpu, normal, run
from tests.helpers import module_of, optimized


def doubled(arrays):
    return [2 * x for x in arrays]


def test_independent_kernels_share_launches():
    arrays = [normal(n + 1) for n in range(20)]
    assert [len(joined_in(x)) for x in launches(doubled, arrays)] == [16, 4]
    for got, x in zip(run(doubled, arrays), arrays, strict=True):
        np.testing.assert_array_equal(got, 2 * x)


def test_a_kernel_waits_for_what_it_reads():
    assert len(launches(lambda x: jnp.cumsum(jnp.cumsum(x)), normal(200))) == 2


def test_long_kernels_stay_apart():
    shapes = [jax.ShapeDtypeStruct((4096, 8192 + n), np.float32) for n in (0, 1)]
    assert len(launches(doubled, shapes)) == 2


def test_a_cpu_joins_nothing():
    optimized(module := module_of(doubled, [normal(3), normal(4)]), cpu_target())
    assert sum(x.opcode == "fusion" for x in module.entry.instructions) == 2


@pytest.mark.parametrize("trips", [2, 3])
def test_state_is_read_before_a_launch_overwrites_it(trips):
    def step(n, state):
        rows, total, other = state
        return rows.at[n].set(other[:70]), total + rows.sum(1), jnp.cumsum(other) % 7 + n

    state = expected = integers(9, 5, 70), integers(9, 5), integers(9, 300)
    for n in range(trips):
        expected = step(n, list(map(jnp.asarray, expected)))
    results = run(lambda state: lax.fori_loop(0, trips, step, state), state)
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_loops_counter_needs_no_launch_of_its_own():
    def shifts(x):
        return lax.fori_loop(0, 6, lambda n, x: jnp.roll(x, 1) + n, x)

    optimized(module := module_for_gpu(shifts, normal(1 << 16)), H100)
    (loop,) = (x for x in module.entry.instructions if x.opcode == "while")
    (step,) = (x for x in loop.called[1].instructions if x.opcode == "fusion")
    assert {x.shape.size for x in joined_in(step)} == {1, 1 << 16}
