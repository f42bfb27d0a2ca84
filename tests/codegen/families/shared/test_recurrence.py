import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.codegen.kernel.values import Load, only, stride
from jax_kiln.codegen.loops.ir import For, walk
from tests.codegen.plans import planned
from tests.fuzzing.interpreted import run_interpreted
from tests.helpers import check_against_reference, module_of, optimized, reference
from tests.oracle import assert_same, random_arguments

CPU, GPU = cpu_target("avx2"), gpu_target("sm_90")


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def filtered(start, moves):
    return lax.scan(lambda p, a: ((p := a @ p & 7), p.sum()), start, moves)


def collatz(n):
    def step(state):
        n, count = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n % 1000, 0))[1]


def remembering(ring, rows):
    def step(state, row):
        ring, at = state
        return (ring.at[at % len(ring)].set(row), at + row % 3), ring[(at + 1) % len(ring)]

    return lax.scan(step, (ring, 0), rows)


def mixing(x):
    return lax.fori_loop(0, 5, lambda _, x: x + jnp.roll(x, 1), x)


def schedules(function, *args, target=CPU):
    module = module_of(function, *args)
    kernels = optimized(module, target)
    fused = (x for x in module.host_instructions() if x.name == "while_fusion")
    return [plan.schedule for x in fused for plan in kernels.plans(kernels.number(x))]


LOOPS = {
    "small matrices": (filtered, ints(3, 3), ints(9, 3, 3)),
    "vectors' width": (filtered, ints(4, 4), ints(9, 4, 4)),
    "a batch": (jax.vmap(filtered), ints(64, 2, 2), ints(64, 6, 2, 2)),
    "a ragged batch": (jax.vmap(filtered), ints(1003, 2, 2), ints(1003, 6, 2, 2)),
    "two batches": (jax.vmap(jax.vmap(filtered)), ints(3, 37, 2, 2), ints(3, 37, 6, 2, 2)),
    "a conditional": (collatz, ints()),
    "indexed state": (remembering, ints(5), ints(20)),
    "indexed memory": (remembering, ints(500), ints(20)),
    "indexed state in a batch": (jax.vmap(remembering), ints(21, 5), ints(21, 20)),
    "indexed memory in a batch": (jax.vmap(remembering), ints(40, 50), ints(40, 20)),
    "lanes that mix": (mixing, ints(64)),
}


@pytest.mark.parametrize("case", LOOPS)
def test_a_loop_is_one_kernel_that_gives_the_references_bits(case):
    assert len(schedules(*LOOPS[case])) == 1
    check_against_reference(module_of(*LOOPS[case]))
    args = random_arguments(module := module_of(*LOOPS[case]))
    expected = reference(module, args)
    assert_same(run_interpreted(module, args), expected)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_only_independent_lanes_are_shared_out(target):
    assert "lanes=1)" not in schedules(*LOOPS["a ragged batch"], target=target)[0]
    assert schedules(mixing, ints(8), target=target) == ["RecurrenceSchedule(lanes=1)"]
    assert schedules(mixing, ints(100_000), target=target) == []


def test_a_gpu_keeps_loops_that_could_not_be_stopped_on_the_host():
    assert schedules(collatz, ints(), target=GPU) == []


def test_small_state_is_all_in_variables_whose_indices_need_no_clamp():
    module = module_of(filtered, ints(3, 3), ints(200, 3, 3))
    kernels = optimized(module, CPU)
    (fusion,) = (x for x in module.entry.instructions if x.name == "while_fusion")
    (program,) = kernels.programs(number := kernels.number(fusion))
    assert {local.size for local in program.locals} == {1}
    assert "toindex" not in kernels.text(number)


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("count", [5, 40, 200])
def test_colliding_updates_of_a_single_element_all_count(count, mode):
    def tallied(total, places, updates):
        return lax.fori_loop(0, 6, lambda _, x: (x * 2).at[places].add(updates, mode=mode), total)

    args = np.int32([1]), np.arange(count, dtype=np.int32) % 2, np.ones(count, np.int32)
    assert schedules(tallied, *args)
    each_step = count if mode == "clip" else (count + 1) // 2
    assert jax.jit(tallied)(*args) == 64 + 63 * each_step


def own_matrices(side):
    def run(matrix, gain, drive):
        def step(state, x):
            return ((state @ matrix if side else matrix @ state) + gain * x) & 15, None

        return lax.scan(step, gain, drive)[0]

    return jax.vmap(run, (0, 0, None))


@pytest.mark.parametrize(("side", "lanes", "size"), [(0, 70, 24), (1, 37, 17), (1, 200, 3)])
def test_each_lanes_own_matrix_is_gathered_only_once(side, lanes, size):
    args = ints(lanes, size, size), ints(lanes, size), ints(9)
    (program,) = (x for x in planned(own_matrices(side), *args)[1] if x.locals)
    (loop,) = (x for x in walk(program.body) if isinstance(x, For))
    steps = [
        stride(load.offset, block.axis)
        for x in walk(loop.body)
        for block in x.tiling.blocks
        for load in only(Load, x.nest.values)
    ]
    assert set(steps) == {0, 1}
    module = module_of(own_matrices(side), *args)
    inputs = random_arguments(module)
    expected = reference(module, inputs)
    assert_same(run_interpreted(module, inputs, CPU), expected)
    check_against_reference(module_of(own_matrices(side), *args))


def test_scalar_state_is_not_copied_in_vectors():
    def smooth(state, x):
        stages = [x := 3 * state[n] + x for n in range(8)]
        return jnp.stack(stages), x

    def function(state, xs):
        return lax.scan(smooth, state, xs)

    check_against_reference(module_of(function, ints(8), ints(50)))
    _, programs = planned(function, ints(8), ints(50))
    assert not {local.size for each in programs for local in each.locals} & {8}
