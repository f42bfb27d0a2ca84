"""Reducers and comparators that hold arrays and control flow, as JAX programs write them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.expand.expand_reducers import expand_reducers
from jax_kiln.hlo.devices import Devices
from jax_kiln.hlo.formats.reading import read_module
from jax_kiln.hlo.ops.reduction import is_elementwise
from tests.helpers import (
    MAX,
    apply_pass,
    check_against_reference,
    check_unchanged,
    compile_and_run,
    parse,
)

expand = functools.partial(expand_reducers, target=cpu_target("avx2"))
X = np.int32([[3, 9, 4, 6], [12, 18, 6, 30]])
MAXIMA = {
    "stack": lambda a, b: jnp.stack([a, b]).max(),
    "indexing": lambda a, b: jnp.stack([a, b])[(b > a).astype(np.int32)],
    "sort": lambda a, b: jnp.sort(jnp.stack([a, b]))[1],
    "update": lambda a, b: jnp.full(2, a).at[0].max(b)[0],
    "cond": lambda a, b: lax.cond(a > b, lambda: a, lambda: b),
    "fixed loop": lambda a, b: lax.fori_loop(0, 3, lambda _, c: jnp.maximum(c, b), a),
    "while": lambda a, b: lax.while_loop(lambda c: c < b, lambda c: c + 1, a),
    "another fold": lambda a, b: lax.reduce(jnp.stack([a, b]), np.int32(0), MAXIMA["cond"], (0,)),
}


@pytest.mark.parametrize("how", MAXIMA)
def test_reductions_windows_and_scatters(how):
    def maxima(x):
        windows = lax.reduce_window(x, np.int32(0), MAXIMA[how], (1, 2), (1, 2), [(0, 0), (1, 1)])
        raised = x.at[:, jnp.array([2, 0, 7])].apply(lambda old: MAXIMA[how](old, np.int32(5)))
        return lax.reduce(x, np.int32(0), MAXIMA[how], (1,)), windows, raised

    rows, windows, raised = jax.jit(maxima)(X)
    assert_array_equal(rows, [9, 30])
    assert_array_equal(windows, [[3, 9, 6], [12, 18, 30]])
    assert_array_equal(raised, [[5, 9, 5, 6], [12, 18, 6, 30]])


def test_a_reduction_of_two_sharded_arrays():
    def step(x, y):
        return jnp.gcd(x[0], y[0]), x[1] + y[1]

    x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "i"), jax.P("i")))
    divisors, sums = jax.jit(lambda x: lax.reduce((x, x), (0, 0), step, (0,)))(x)
    assert_array_equal(divisors, [3, 9, 2, 6])
    assert_array_equal(sums, X.sum(0))


CHOICES = """
first { p = (f32[], f32[]) parameter(0) \n ROOT a = f32[] get-tuple-element(p), index=0 }
second { p = (f32[], f32[]) parameter(0) \n ROOT b = f32[] get-tuple-element(p), index=1 }
is_larger {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  pair = (f32[], f32[]) tuple(a, b)
  is_less = pred[] compare(a, b), direction=LT
  top = f32[] conditional(is_less, pair, pair), true_computation=second, false_computation=first
  ROOT r = pred[] compare(top, b), direction=GT
}"""


@pytest.mark.parametrize(
    "entry",
    [
        """x = f32[7,3] parameter(0)
        y = s32[7,3] convert(x)
        keys = f32[7,3] convert(y)
        ROOT r = f32[7,3] sort(keys), dimensions={0}, to_apply=is_larger""",
        """x = f32[9] parameter(0)
        s = f32[4] parameter(1)
        low = f32[] constant(-inf)
        ROOT r = f32[9] select-and-scatter(x, s, low), window={size=3 stride=2},
          select=is_larger, scatter=max""",
    ],
    ids=["sort", "select-and-scatter"],
)
def test_comparators(entry):
    module = parse(entry, MAX + CHOICES)
    assert apply_pass(expand, module)
    folds = (x for x in module.instructions() if x.opcode not in ("while", "conditional"))
    assert all(is_elementwise(callee) for x in folds for callee in x.called)
    check_against_reference(parse(entry, MAX + CHOICES))


@pytest.mark.parametrize(
    "collective, columns",
    [("all_reduce", 4), ("reduce_scatter", 2)],
)
def test_collectives(collective, columns):
    scalar, groups = "tensor<i32>", "replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>"
    program = f"""func.func @main(%x: tensor<2x4xi32>) -> tensor<2x{columns}xi32> {{
      %y = "stablehlo.{collective}"(%x) ({{ ^bb0(%a: {scalar}, %b: {scalar}):
        %c = "stablehlo.case"(%a) ({{ stablehlo.return %b : {scalar} }}, {{
          %s = stablehlo.add %a, %b : {scalar}
          stablehlo.return %s : {scalar} }}) : ({scalar}) -> {scalar}
        stablehlo.return %c : {scalar}
      }}) {{{groups}{", scatter_dimension = 1 : i64" * (columns == 2)}}}
        : (tensor<2x4xi32>) -> tensor<2x{columns}xi32>
      return %y : tensor<2x{columns}xi32> }}"""
    (result,) = compile_and_run(read_module(program.encode(), "mlir", Devices(2, 1)), [X])
    assert_array_equal(result, 2 * X[:, :columns])


def test_an_elementwise_reducer_stays():
    entry = """x = f32[4] parameter(0)
      low = f32[] constant(-inf)
      ROOT r = f32[] reduce(x, low), dimensions={0}, to_apply=max"""
    check_unchanged(expand, entry, MAX)
