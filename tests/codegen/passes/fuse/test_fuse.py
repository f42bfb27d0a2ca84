import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.compiler import build
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.fuse.fuse import fuse
from jax_kiln.hlo.formats.reading import read_module
from jax_kiln.support.options import Options
from tests.helpers import ADD, MAX, apply_pass, compile_module, opcodes, parse

run_fuse = functools.partial(fuse, target=cpu_target("avx2"))


def kernels(entry):
    """The opcodes of each fusion, without the ones that cost nothing."""
    module = parse(entry, ADD + MAX)
    apply_pass(run_fuse, module)
    fused = [each.called[0] for each in module.entry.instructions if each.opcode == "fusion"]
    return [
        " ".join(x for x in opcodes(each) if x not in ("broadcast", "constant", "tuple"))
        for each in fused
    ]


def test_softmax_is_one_kernel():
    assert kernels(
        """x = f32[64,200] parameter(0)
        low = f32[] constant(-inf)
        zero = f32[] constant(0)
        top = f32[64] reduce(x, low), dimensions={1}, to_apply=max
        tops = f32[64,200] broadcast(top), dimensions={0}
        shifted = f32[64,200] subtract(x, tops)
        e = f32[64,200] exponential(shifted)
        sum = f32[64] reduce(e, zero), dimensions={1}, to_apply=add
        sums = f32[64,200] broadcast(sum), dimensions={0}
        ROOT r = f32[64,200] divide(e, sums)"""
    ) == ["reduce subtract exponential reduce divide"]


def test_a_product_takes_its_transpose_and_epilogue_but_not_another_product():
    assert kernels(
        """x = f32[32,32] parameter(0)
        t = f32[32,32] transpose(x), dimensions={1,0}
        a = f32[32,32] dot(x, t), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        b = f32[32,32] abs(a)
        ROOT c = f32[32,32] dot(b, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
    ) == ["transpose dot abs", "dot"]


def test_siblings_share_one_pass_over_their_input():
    assert kernels(
        """x = f32[4096] parameter(0)
        a = f32[4096] negate(x)
        b = f32[4096] abs(x)
        ROOT r = (f32[4096], f32[4096]) tuple(a, b)"""
    ) == ["negate abs"]


def test_costly_work_is_stored_and_not_repeated_for_every_row():
    assert kernels(
        """x = f32[256] parameter(0)
        y = f32[256,256] parameter(1)
        e = f32[256] tanh(x)
        rows = f32[256,256] broadcast(e), dimensions={1}
        ROOT r = f32[256,256] add(rows, y)"""
    ) == ["tanh", "add"]


def test_siblings_stay_apart_when_one_needs_the_other():
    assert kernels(
        """x = f32[300,300] parameter(0)
        a = f32[300,300] tanh(x)
        d = f32[300,300] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        b = f32[300,300] add(d, x)
        ROOT r = (f32[300,300], f32[300,300]) tuple(a, b)"""
    ) == ["tanh", "dot add"]


def test_an_update_in_place_does_not_read_what_it_overwrites():
    assert kernels(
        """x = f32[64] parameter(0)
        head = f32[63] slice(x), slice={[0:63]}
        one = s32[] constant(1)
        ROOT r = f32[64] dynamic-update-slice(x, head, one)"""
    ) == ["slice", "dynamic-update-slice"]


def deepest_products(module):
    """How many products at most one kernel nests, each inside the loop of the next."""
    depths = {}
    for x in module.instructions():
        depths[x] = (x.opcode == "dot") + max((depths[each] for each in x.operands), default=0)
    return max(depths.values())


@pytest.mark.parametrize("batch, links, deepest", [((2048,), 12, 1), ((), 24, 3)])
def test_a_chain_of_small_products_does_not_nest_them_all(batch, links, deepest):
    def chain(moves):
        return jnp.stack(list(itertools.accumulate(moves, jnp.matmul)))

    moves = jax.ShapeDtypeStruct((links, *batch, 4, 4), "f")
    module = read_module(jax.jit(chain).lower(moves).as_text().encode(), "mlir")
    compile_module(module, cpu_target("avx2"), Options())
    assert deepest_products(module) <= deepest


@pytest.mark.parametrize("step", [lambda x: x.reshape(6, 10).T, lambda x: x.reshape(4, 15)[::-1].T])
def test_a_long_chain_of_reshapes_makes_index_arithmetic_in_proportion(step):
    def chain(x):
        return functools.reduce(lambda x, _: step(x), range(60), x)

    x = np.arange(60, dtype=np.int32)
    module = read_module(jax.jit(chain).lower(x).as_text().encode(), "mlir")
    table = build(module, cpu_target("avx2"), Options()).kernels
    assert max(len(nest.values) for x in table.fusions for nest in table.kernel(x).nests) < 100
    np.testing.assert_array_equal(jax.jit(chain)(x), chain(x))
