import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.simplify.rewrite_stencils import rewrite_stencils
from jax_kiln.codegen.passes.simplify.simplify import simplify
from jax_kiln.hlo.formats.reading import read_module
from tests.helpers import compile_and_run, optimized

GRID = np.random.default_rng(0).normal(size=(290, 241)).astype(np.float32)
GRID[0, 5], GRID[7, 0], GRID[9, 9] = -0.0, np.nan, np.inf


def neighbours(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def module_of(function):
    module = read_module(jax.jit(function).lower(GRID).as_text().encode(), "mlir")
    inline_calls(module)
    simplify(module)
    return module


def check_beside_the_update_in_place(function, monkeypatch):
    """The evaluator takes too long over a scatter of this size."""
    (rewritten,) = compile_and_run(module_of(function), [GRID])
    monkeypatch.setattr("jax_kiln.codegen.passes.simplify.rewrite_stencils._LEAST_SHARE", 2)
    (plain,) = compile_and_run(module_of(function), [GRID])
    np.testing.assert_array_equal(rewritten, plain)
    assert (np.signbit(rewritten) == np.signbit(plain))[plain == 0].all()


@pytest.mark.parametrize(
    "step",
    [
        lambda u: u.at[1:-1, 1:-1].set(0.25 * neighbours(u)),
        lambda u: u.at[1:-1, 1:-1].add(neighbours(u)),
        lambda u: u.at[:, 3:].max(u[:, :-3]),
        lambda u: u.at[2:, :-1].set(u[:-2, 1:] - u[2:, :-1]),
        lambda u: jax.lax.dynamic_update_slice(u, neighbours(u), (1, 1)),
    ],
)
def test_a_stencil_becomes_a_whole_array(step, monkeypatch):
    assert rewrite_stencils(module := module_of(step), cpu_target())
    assert not {x.opcode for x in module.instructions()} & {"scatter", "dynamic-update-slice"}
    check_beside_the_update_in_place(step, monkeypatch)


@pytest.mark.parametrize(
    "step",
    [
        lambda u: u.at[1:-1, 1:-1].set(2 * u[1:-1, 1:-1]),
        lambda u: u.at[0].set(u[1]),
        lambda u: u.at[:50].set(u[1:51]),
        lambda u: u.at[1:-1:2].set(u[2::2]),
        lambda u: jax.lax.dynamic_update_slice(u, neighbours(u), (3, 1)),
        lambda u: jax.lax.dynamic_update_slice(u, neighbours(u), (u[1, 1].astype(int), 1)),
    ],
    ids=["in place", "an edge", "a small part", "strided", "clamped", "anywhere"],
)
def test_other_updates_stay(step):
    assert not rewrite_stencils(module_of(step), cpu_target())


def test_a_loop_of_them_stores_each_step_once(monkeypatch):
    def relax(u):
        step = lambda _, u: u.at[1:-1, 1:-1].set(neighbours(u) / 4)  # noqa: E731
        return jax.lax.fori_loop(0, 9, step, jnp.tile(u, (2, 2)))

    optimized(module := module_of(relax), cpu_target("avx2"))
    (loop,) = (x for x in module.entry.instructions if x.opcode == "while")
    large = [x for x in loop.called[1].instructions if x.opcode == "fusion" and x.shape.size > 1]
    assert len(large) == 1
    check_beside_the_update_in_place(relax, monkeypatch)
