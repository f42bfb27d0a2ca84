import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.loops.distribute_products import distribute_products
from jax_kiln.codegen.passes.normalise.flatten_tuples import flatten_tuples
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.simplify.simplify import simplify
from jax_kiln.hlo.verifier import verify
from tests.helpers import compile_and_run, module_of, reference
from tests.oracle import assert_same

distribute = functools.partial(distribute_products, target=cpu_target())


def integers(*dims):
    """Small, so that sums of their products are exact in any order."""
    return np.random.default_rng(sum(dims)).integers(-1, 2, dims).astype("f4")


W, U, XS, YS = integers(40, 48), integers(48, 48), integers(9, 40), integers(9, 48)
ROWS = integers(9, 2, 40)


def recurrent(product, reverse=False):
    def run(w, u, xs):
        def step(h, x):
            return (h := jnp.clip(product(x, h, w, u), -2, 2)), h

        return lax.scan(step, jnp.zeros((*xs.shape[1:-1], 48)), xs, reverse=reverse)[1]

    return run


def summing(step, **options):
    return lambda w, xs, ys: lax.scan(lambda t, x: step(t, *x), w, (xs, ys), **options)


def outer(x, y):
    return lax.dot_general(x, y, (((), ()), ((), ())))


def linear(w, u, xs):
    def step(h, x):
        return (h := jax.nn.relu(x @ w) + jnp.where(h @ u > 0, h, 0) + h @ u / 64), h

    return lax.scan(step, jnp.zeros((*xs.shape[1:-1], 48)), xs)[1].sum()


def prepared(function, args):
    module = module_of(function, *args, keep_unused=True)
    for each in (inline_calls, flatten_tuples, simplify):
        each(module)
    return module


def products_in_loops(module):
    bodies = (x.called[1] for x in module.entry.instructions if x.opcode == "while")
    return [x for body in bodies for x in body.instructions if x.opcode == "dot"]


# Each with how many products its loops keep.
MOVED = {
    "an input": (recurrent(lambda x, h, w, u: x @ w + h @ u), (W, U, XS), 1),
    "backwards": (recurrent(lambda x, h, w, u: x @ w + h @ u, True), (W, U, ROWS), 1),
    "the weight first": (
        recurrent(lambda x, h, w, u: jnp.einsum("oi,bi->ob", w, x).T + h),
        (W.T, U, ROWS),
        0,
    ),
    "joined to the state": (
        recurrent(lambda x, h, w, u: jnp.concatenate([h, x], -1) @ w),
        (integers(88, 48), U, ROWS),
        1,
    ),
    "a sum": (summing(lambda t, x, y: (t + outer(x, y), None)), (W, XS, YS), 0),
    "two terms and a constant": (
        summing(lambda t, x, y: (outer(y * y, x).T + (t + 1) + outer(-x, y), x), reverse=True),
        (W, XS, YS),
        0,
    ),
    "inputs that run in both directions": (
        lambda w, xs, ys: lax.fori_loop(
            0,
            9,
            lambda n, t: (
                t
                + outer(
                    *(
                        lax.dynamic_index_in_dim(x, at, 0, False, allow_negative_indices=False)
                        for x, at in ((xs, n), (ys, 8 - n))
                    )
                )
            ),
            w,
        ),
        (W, XS, YS),
        0,
    ),
}


@pytest.mark.parametrize("case", MOVED)
def test_thin_products_leave_the_loop(case):
    function, args, kept = MOVED[case]
    expected = reference(module := prepared(function, args), args)
    assert distribute(module)
    verify(module)
    assert len(products_in_loops(module)) == kept
    for got in (reference(module, args), compile_and_run(prepared(function, args), args)):
        assert_same([x + 0 for x in got], [x + 0 for x in expected])


def test_a_gradient_keeps_only_the_recurrent_products():
    function, args = jax.grad(linear, (0, 1)), (W, U, ROWS)
    expected = reference(module := prepared(function, args), args)
    assert distribute(module) and len(products_in_loops(module)) == 2
    for got, want in zip(compile_and_run(prepared(function, args), args), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6 * abs(want).max())


KEPT = {
    "the total is read": (summing(lambda t, x, y: (t + outer(x, y), t[0])), (W, XS, YS)),
    "the new total is read": (summing(lambda t, x, y: (t := t + outer(x, y), t[0])), (W, XS, YS)),
    "the total decays": (summing(lambda t, x, y: (t / 2 + outer(x, y), None)), (W, XS, YS)),
    "the total doubles": (summing(lambda t, x, y: (t + (t + outer(x, y)), None)), (W, XS, YS)),
    "the term is read": (summing(lambda t, x, y: (t + (z := outer(x, y)), z[0])), (W, XS, YS)),
    "each step rounds": (
        summing(lambda t, x, y: (t + outer(x, y), None)),
        [x.astype(jnp.bfloat16) for x in (W, XS, YS)],
    ),
    "few steps": (summing(lambda t, x, y: (t + outer(x, y), None)), (W, XS[:4], YS[:4])),
    "many rows": (recurrent(lambda x, h, w, u: x @ w + h), (W, U, integers(9, 64, 40))),
    "too much to stack": (
        lambda w, x, y: lax.fori_loop(0, 10**6, lambda n, t: t + outer(x * n, y), w),
        (W, XS[0], YS[0]),
    ),
}


@pytest.mark.parametrize("case", KEPT)
def test_other_products_stay(case):
    assert not distribute(prepared(*KEPT[case]))
