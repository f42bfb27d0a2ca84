import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

from jax_kiln.codegen.analysis.reducers import commutes
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.normalise.order_reductions import order_reductions
from tests.gpu import plans
from tests.helpers import module_of


def on_this_device(function, *args):
    return jax.jit(function)(*args)


def on_a_gpu(function, *args):
    return plans.run(function, *args)[0]


def over_four_devices(function, x):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    by_columns = jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "x"))
    return jax.jit(function)(jax.device_put(x, by_columns))


RUNS = pytest.mark.parametrize("run", [on_this_device, on_a_gpu, over_four_devices])


def first_that_is_not_zero(x, y):
    return jnp.where(x != 0, x, y)


def reducers_of(function, *args):
    inline_calls(module := module_of(function, *args))
    order_reductions(module)
    return [x.called[0] for x in module.entry.instructions if x.opcode == "reduce"]


@RUNS
@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("shape, axis", [((6, 516), 1), ((3, 20_000), 1), ((700, 20), 0)])
def test_the_first_nan_or_extreme_wins(run, name, shape, axis):
    x = plans.integers(50, *shape).astype(np.float32)
    x[(x == 7) & (np.indices(shape)[1 - axis] % 2 == 0)] = np.nan
    assert_array_equal(run(lambda x: getattr(jnp, name)(x, axis), x), getattr(np, name)(x, axis))


@RUNS
@pytest.mark.parametrize(
    "shape, axes", [((1000,), (0,)), ((40_000,), (0,)), ((300, 5, 40), (2, 0)), ((900, 8), (0,))]
)
def test_a_reducer_that_does_not_commute_sees_its_elements_in_order(run, shape, axes):
    x = plans.integers(10_000, *shape) * (plans.normal(*shape) > 2)
    rows = np.moveaxis(x, sorted(axes), range(len(axes))).reshape(np.prod(np.take(shape, axes)), -1)
    first = np.take_along_axis(rows, (rows != 0).argmax(0)[None], 0).ravel()
    found = run(lambda x: lax.reduce(x, np.int32(0), first_that_is_not_zero, axes), x)
    assert_array_equal(np.ravel(found), first)


@pytest.mark.parametrize("run", [on_this_device, on_a_gpu])
@pytest.mark.parametrize("length", [100, 300])
def test_a_window_that_reaches_to_the_end_sees_its_elements_in_order(run, length):
    def next_that_is_set(x):
        window = (length,), (1,), [(0, length - 1)]
        return lax.reduce_window(x, np.int32(0), first_that_is_not_zero, *window)

    places = np.arange(1, length + 1, dtype=np.int32)
    found = run(next_that_is_set, np.where(places % 10, 0, places))
    assert_array_equal(found, -(-places // 10) * 10)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.int8, bool])
def test_argmax_may_take_any_order(dtype):
    (reducer,) = reducers_of(jnp.argmax, np.zeros(9, dtype))
    assert commutes(reducer)


@pytest.mark.parametrize(
    "reducer, dtype, expected",
    [
        (lambda x, y: x + y - y * x, np.float32, True),
        (lambda x, y: jnp.where(x > y, x, y), np.int32, True),
        (lambda x, y: jnp.where(x > y, x, y), np.float32, False),
        (lambda x, y: jnp.where(x > 5, x, jnp.maximum(x, y)), np.int32, False),
        (lambda x, y: jnp.where(abs(x) > abs(y), x, y), np.int32, False),
        (lambda x, y: y, np.int32, False),
    ],
)
def test_what_is_proved_to_commute(reducer, dtype, expected):
    (found,) = reducers_of(lambda x: lax.reduce(x, dtype(0), reducer, [0]), np.zeros(9, dtype))
    assert commutes(found) == expected
