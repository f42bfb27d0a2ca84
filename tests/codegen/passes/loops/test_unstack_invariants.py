import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from tests.helpers import check_against_reference, module_of, optimized

STEPS = 9
RNG = np.random.default_rng(0)
W, XS = (RNG.integers(-1, 2, dims).astype(np.float32) for dims in ((6, 6), (STEPS, 2, 6)))


def has_stack(function):
    check_against_reference(module_of(function, W, XS), [W, XS], rtol=1e-5)
    optimized(module := module_of(function, W, XS), cpu_target("avx2"))
    loops = [x for x in module.instructions() if x.opcode == "while"]
    assert loops
    return any(x.dims[-3:] == (STEPS, 6, 6) for loop in loops for x in loop.shape.leaves())


@pytest.mark.parametrize("reverse", [False, True])
def test_a_stack_of_one_matrix_goes_from_one_loop_to_the_next_as_that_matrix(reverse):
    def there_and_back(w, xs):
        h, saved = lax.scan(lambda h, x: (h @ w % 3 + x, 2 * w.T), xs[0], xs, reverse=reverse)
        return lax.scan(lambda h, m: (h @ m % 5, None), h, saved, reverse=not reverse)[0]

    assert not has_stack(there_and_back)


def test_the_gradient_of_a_scan_keeps_one_transpose():
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.maximum(h @ w.T, x), None), xs[0], xs)[0].sum()

    assert not has_stack(jax.grad(loss))


def test_so_does_that_of_a_scan_in_a_scan():
    def loss(w, xs):
        def inner(h, _):
            return lax.scan(lambda h, x: (jnp.maximum(h @ w.T / 2, x), None), h, xs)

        return lax.scan(inner, xs[0], length=3)[0].sum()

    assert not has_stack(jax.grad(loss))


def test_a_stack_that_is_a_result_is_still_whole():
    assert not has_stack(lambda w, xs: lax.scan(lambda h, x: (h * x + 1, -w), xs[0], xs))


@pytest.mark.parametrize(
    "trips, place, part",
    [
        (STEPS - 1, lambda n: n, lambda w, stack, n: w),
        (STEPS, lambda n: n + 1, lambda w, stack, n: w),
        (STEPS, lambda n: 7 - n, lambda w, stack, n: w),
        (STEPS, lambda n: n, lambda w, stack, n: w + n),
        (STEPS, lambda n: n, lambda w, stack, n: w + stack[0]),
    ],
)
def test_not_if_a_slice_is_left_out_or_the_slices_differ(trips, place, part):
    def fill(w, xs):
        def step(n, stack):
            update, start = part(w, stack, n)[None], (place(n), 0, 0)
            return lax.dynamic_update_slice(stack, update, start, allow_negative_indices=False)

        return lax.fori_loop(0, trips, step, jnp.full((STEPS, 6, 6), xs.sum()))

    assert has_stack(fill)


def test_not_if_the_loop_reads_the_stack_as_it_grows():
    def fill(w, xs):
        def step(n, state):
            stack = lax.dynamic_update_slice(
                state[0], w[None], (n, 0, 0), allow_negative_indices=False
            )
            return stack, state[1] + stack.sum()

        return lax.fori_loop(0, STEPS, step, (jnp.zeros((STEPS, 6, 6)), xs.sum()))

    assert has_stack(fill)
