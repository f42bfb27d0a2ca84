import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.loops.ir import Block
from jax_kiln.codegen.schedule.recipes import IllegalStep, Recipe
from tests.codegen.plans import computes, plans_of, shaped
from tests.fuzzing import recipes
from tests.helpers import module_of, optimized, reference
from tests.oracle import assert_same


def normalised(x):
    squares = (x * x + 1) * x
    return squares * squares.sum(1, keepdims=True) - squares.max(1, keepdims=True)


def chained(x):
    for n in range(20):
        x = jnp.abs(x - n) % 7
    return x


def scattered(x):
    return x.at[(x[:, 0].astype(int) + 3) % 4].add(x[::-1])


def decaying(x):
    return lax.scan(lambda s, row: (s @ x[:5, :5] % 5 + row[:5], s), x[:3, :5], x)


# On small whole numbers, each is exact in any order.
PROGRAMS = {
    "rows": normalised,
    "columns": lambda x: x - x.sum(0) * (x * x).sum(0),
    "everything": lambda x: x - x.sum(),
    "nested": lambda x: jnp.abs(x[:, None] - x).sum(-1).min(1),
    "places": lambda x: (x.argmax(1), x.argmin(0)),
    "transposed": lambda x: x.T * 2 + x[:, 0],
    "in place": lambda x: lax.fori_loop(0, 3, lambda _, y: y + x.T, jnp.tile(x[:, 0], (43, 1))),
    "scans": lambda x: (x.cumsum(0), lax.cummax(x, 1, reverse=True)),
    "scatter": scattered,
    "chain": chained,
    "loop": decaying,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_legal_steps_keep_the_meaning(name):
    x = np.random.default_rng(0).integers(-3, 4, (37, 43)).astype(np.float32)
    expected = reference(module_of(PROGRAMS[name], x), [x])
    for seed in range(8):
        assert_same(recipes.compile_and_run(module_of(PROGRAMS[name], x), [x], seed), expected)


def recipe_of(function, dtype="f4"):
    """For the last nest of its last kernel."""
    module = module_of(function, shaped(dtype, 37, 43))
    kernels = optimized(module, cpu_target("avx2"))
    *_, fusion = (x for x in module.entry.instructions if x.opcode == "fusion")
    return Recipe.of(kernels.kernel(fusion).nests[-1])


def test_points_that_collide_are_not_run_at_once():
    recipe = recipe_of(scattered)
    (turn,) = recipe.nest.serial
    (column,) = set(recipe.nest.grid) - {turn}
    assert recipe.vectorise(column, 8).parallelise(column, 16).tiling.shares == ((column, 3, 16),)
    for step, *args in [
        (recipe.vectorise, turn, 8),
        (recipe.parallelise, turn, 8),
        (recipe.split, turn, 8),
        (recipe.tile, Block(turn, 8)),
        (recipe.unroll, [column]),
        (recipe.atomic,),
    ]:
        with pytest.raises(IllegalStep):
            step(*args)


def test_updates_of_integers_may_collide_once_they_are_atomic():
    recipe = recipe_of(scattered, "i4")
    (turn,) = recipe.nest.serial
    with pytest.raises(IllegalStep, match="tasks are independent"):
        recipe.parallelise(turn, 8)
    assert recipe.atomic().parallelise(turn, 8).tiling.shares == ((turn, 5, 8),)


def test_a_scan_stays_whole_and_innermost():
    recipe = recipe_of(lambda x: x.cumsum(0))
    column, row = recipe.tiling.order
    assert row.extent == 37
    with pytest.raises(IllegalStep, match="innermost"):
        recipe.reorder((row, column))
    with pytest.raises(IllegalStep, match="tasks are independent"):
        recipe.parallelise(row, 8)


def test_tasks_never_share_a_vector_that_steps_back():
    recipe = recipe_of(lambda x: x + x[0])
    _, column = recipe.nest.grid
    with pytest.raises(IllegalStep, match="whole vectors"):
        recipe.vectorise(column, 8).parallelise(column, 12)
    with pytest.raises(IllegalStep, match="before tasks"):
        recipe.parallelise(column, 12).vectorise(column, 8)
    assert recipe.vectorise(column, 8).parallelise(column, 8).tiling.shares == ((column, 5, 8),)


def test_a_plan_names_its_steps_and_those_of_the_nests_inside():
    (plan,) = plans_of(module_of(lambda x: x.T, shaped("f4", 48, 64)), "avx2")
    assert plan.schedules == ["split(i, 16) reorder(k, j, l) vectorise(j, 16) transpose(l)"]
    (nest,) = computes(lambda x: x.T, shaped("f4", 48, 64))
    assert nest.tiling.transposed
    x = shaped("f4", 1024, 16)
    (plan,) = plans_of(module_of(lambda x: jax.nn.softmax(x @ x.T) @ x, x), "avx2")
    assert "Attention" in plan.schedules[0] and "vectorise(" in str(plan.schedules[1:])
