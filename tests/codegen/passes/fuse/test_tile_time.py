import dataclasses
import random
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.runtime.loading import direct
from jax_kiln.support.options import Options
from tests.codegen.test_tasks import run_apart
from tests.fuzzing import interpreted
from tests.helpers import compile_module, module_of, optimized
from tests.oracle import assert_same

# Its caches are so small that arrays which a test can afford do not fit in them.
SMALL = dataclasses.replace(cpu_target(), threads=2, cached_bytes=60_000, shared_cache_bytes=0)
LARGE = dataclasses.replace(SMALL, shared_cache_bytes=1 << 40)


def grid(*dims, dtype="f4", seed=0):
    x = np.random.default_rng(seed).normal(size=dims or (400, 61))
    return (x + 1j * x[::-1] if dtype == "c8" else x).astype(dtype)


def around(u):
    return sum(jnp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1))


def inner(u):
    return (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


def maxwell(e, hx, hy, t):
    hx, hy = hx.at[:, :-1].add(e[:, :-1] - e[:, 1:]), hy + (e[1:] - e[:-1]) / 2
    e = e.at[1:-1, 1:].add((hy[1:, 1:] - hy[:-1, 1:] - hx[1:-1, 1:] + hx[1:-1, :-1]) / 4)
    return e.at[100, 7].add(t), hx, hy, t + 0.25


def life(u):
    n = sum(jnp.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - u
    return (((n == 3) | (n == 2) & (u == 1)).astype(u.dtype),)


TILED = {
    "fixed edges": (lambda u: (u.at[1:-1, 1:-1].set(inner(u)),), [grid(1100, 61)]),
    "periodic": (lambda u: (around(u) / 4,), [grid()]),
    "padded with zeros": (lambda u: (inner(jnp.pad(u, 1)),), [grid()]),
    "padded with its edges": (lambda u: (inner(jnp.pad(u, 1, "edge")),), [grid()]),
    "two steps of history": (lambda u, old, c: (c * around(u) - old, u, c), [grid()] * 3),
    "two stages": (lambda u: (u + around(u + around(u) / 8) / 8,), [grid()]),
    "edges set afterwards": (lambda u: ((around(u) / 4).at[0].set(1).at[:, -1].set(0),), [grid()]),
    "staggered": (maxwell, [grid(900, 20), grid(900, 20), grid(899, 20), np.float32(1)]),
    "a moving source": (lambda u, n: ((around(u) / 4).at[n].add(1), n + 37), [grid(), np.int32(5)]),
    "three dimensions": (lambda u: (around(u) / 6,), [grid(200, 9, 11)]),
    "planes of a few fields": (lambda u: (jnp.roll(u, (1, 2), (0, 1)) + u,), [grid(3, 500, 17)]),
    "complex": (lambda u: (0.2j * around(u),), [grid(400, 30, dtype="c8")]),
    "bytes": (life, [(grid(1500, 61) > 0).astype("i1")]),
}


def loop_of(step, args, trips=23):
    return module_of(lambda *x: lax.fori_loop(0, trips, lambda _, x: step(*x), x), *args)


def is_tiled(module):
    return any(x.name == "stencil_fusion" for x in module.host_instructions())


def results(step, args, trips, target):
    binary = compile_module(module := loop_of(step, args, trips), target, Options(verify=True))
    return direct.run(binary, args), is_tiled(module)


def check(step, args, trips, target=SMALL):
    """Returns whether it was tiled."""
    (got, tiled), (want, also) = (results(step, args, trips, x) for x in (target, LARGE))
    assert not also
    assert_same(got, want)
    return tiled


@pytest.mark.parametrize("case", TILED)
def test_tiled_steps_give_the_same_bits(case):
    assert check(*TILED[case], trips=23)


@pytest.mark.parametrize("trips", [3, 17, 160, 211])
@pytest.mark.parametrize("threads", [1, 3])
def test_any_count_of_trips_and_strips(trips, threads):
    assert check(*TILED["two steps of history"], trips, dataclasses.replace(SMALL, threads=threads))


def test_inside_another_loop():
    def frames(u):
        return (lax.fori_loop(0, 6, lambda _, u: around(u) / 4, u) * 2,)

    assert check(frames, [grid()], trips=5)


@pytest.mark.parametrize(
    "step",
    [
        lambda u: (around(u) / u.sum(),),
        lambda u: (u[::-1] + around(u),),
        lambda u: (u - u[:1] + around(u),),
        lambda u: (jnp.roll(u, 150, 0) + u,),
        lambda u: (around(u.reshape(61, 400)).reshape(400, 61),),
        lambda u: (u[jnp.argmax(u, 1)] + u,),
        lambda u: (u * 0.5 + 1,),
    ],
    ids="total reversed one_row far reshaped gathered no_neighbours".split(),
)
def test_other_loops_stay(step):
    optimized(module := loop_of(step, [grid()]), SMALL)
    assert not is_tiled(module)


def test_strips_need_nothing_from_each_other():
    args, target = [grid(96, 180)], dataclasses.replace(SMALL, cached_bytes=30_000)
    with mock.patch.object(interpreted, "interpret", run_apart):
        module = loop_of(step := TILED["periodic"][0], args, 3)
        got = interpreted.run_interpreted(module, args, target)
    assert is_tiled(module)
    assert_same(got, results(step, args, 3, LARGE)[0])


def random_step(rng):
    def neighbour():
        down, right, mode = rng.randint(-2, 2), rng.randint(-2, 2), rng.randrange(3)
        if mode == 0:
            return lambda u: jnp.roll(u, (down, right), (0, 1))
        padded = lambda u: jnp.pad(u, 2, "edge" if mode == 1 else "constant")  # noqa: E731
        return lambda u: padded(u)[2 + down :, 2 + right :][: u.shape[0], : u.shape[1]]

    def update():
        target, source, near, kind = *rng.choices((0, 1), k=2), neighbour(), rng.randrange(5)
        box = tuple(slice(rng.randint(0, 3), -rng.randint(1, 3)) for _ in range(2))
        row = rng.choice([0, 1, 50, -1])

        def apply(state):
            u, new = state[target], near(state[source]) / 2
            ways = [
                lambda: u / 2 + new,
                lambda: u.at[box].set(new[box]),
                lambda: u.at[box].add(new[box]),
                lambda: (u + new).at[row].set(1),
                lambda: state[1 - target],
            ]
            return [ways[kind]() if n == target else x for n, x in enumerate(state)]

        return apply

    updates = [update() for _ in range(rng.randint(1, 4))]

    def step(*state):
        for each in updates:
            state = each(state)
        return tuple(state)

    return step


def test_random_stencils():
    tiled = 0
    for rng in map(random.Random, range(16)):
        args = [grid(rows := rng.randint(900, 1300), 19), grid(rows, 19, seed=1)]
        tiled += check(random_step(rng), args, rng.randint(3, 20))
    assert tiled >= 5
