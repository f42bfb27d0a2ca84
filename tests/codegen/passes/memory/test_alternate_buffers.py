import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.support.options import Options
from tests.codegen.passes.pipelines import copies_in
from tests.helpers import check_against_reference, module_of, optimized

X = np.arange(9000, dtype=np.int32)


def stencil(_, x):
    return x + jnp.roll(x, 1)


def outer_loop(function, *args):
    check_against_reference(module_of(function, *args), list(args))
    optimized(module := module_of(function, *args), cpu_target("avx2"))
    return next(x for x in module.entry.instructions if x.opcode == "while")


@pytest.mark.parametrize("trips", [2, 3, 6, 7])
def test_a_stencil_is_never_copied_back_in_the_loop(trips):
    loop = outer_loop(lambda x: lax.fori_loop(0, trips, stencil, x), X)
    assert len(loop["alternating"]) == 1 and copies_in(loop.called[1]) == 0


@pytest.mark.parametrize("trips", [0, 1, 2, 5])
def test_a_loop_of_unknown_length_may_end_in_either_buffer(trips):
    assert (
        "alternating"
        in outer_loop(lambda x, n: lax.fori_loop(0, n, stencil, x), X, np.int32(trips)).attrs
    )


def test_a_condition_reads_the_buffer_whose_turn_it_is():
    loop = outer_loop(lambda x: lax.while_loop(lambda x: x[5] < 30, lambda x: stencil(0, x), x), X)
    assert "alternating" in loop.attrs


def test_loops_alternate_inside_one_another():
    outer_loop(
        lambda x: lax.fori_loop(0, 3, lambda i, x: stencil(i, lax.fori_loop(0, 3, stencil, x)), x),
        X,
    )


def nested(trips):
    """Each level has a stencil of its own, and the inner loop also works on its state in place."""
    inner = nested(trips[1:]) if trips[1:] else lambda x: x
    return lambda x: lax.fori_loop(0, trips[0], lambda _, x: inner(x + jnp.roll(x * 3, 1)), x)


@pytest.mark.parametrize("trips", [(2, 2, 2, 2), (3, 3, 3, 3), (3, 2, 0, 2), (2, 3, 1, 2, 3)])
@pytest.mark.parametrize("is_counted", [True, False])
def test_deep_loops_exchange_their_bindings_inside_one_another(trips, is_counted):
    def function(x, given):
        def level(depth, x):
            if depth == len(trips):
                return x
            count = max(trips[depth], 2) if is_counted else given[depth]
            return lax.fori_loop(0, count, lambda _, x: jnp.roll(x, 1) + level(depth + 1, x * 3), x)

        return level(0, x), given

    loop = outer_loop(function, X, np.int32(trips))
    assert loop["rebinds"] and copies_in(loop.called[1]) == 0


@pytest.mark.parametrize("trips", [(2, 3, 2, 3, 2), (3, 3, 3, 2, 3)])
def test_a_loop_may_alternate_on_a_buffer_that_alternates(trips):
    outer_loop(nested(trips), X)


def test_the_host_program_grows_in_step_with_the_depth_of_its_loops():
    def size(depth):
        module = module_of(nested([3] * depth), X)
        program = build(module, cpu_target("avx2"), Options(verify=True)).program
        assert sum("alternating" in x.attrs for x in module.host_instructions()) == depth
        return len(program.bindings)

    assert size(12) < 2.5 * size(6)


def test_state_that_is_updated_in_place_has_one_buffer():
    loop = outer_loop(lambda x: lax.fori_loop(0, 3, lambda _, x: x + x.sum(), x), X)
    assert "alternating" not in loop.attrs
