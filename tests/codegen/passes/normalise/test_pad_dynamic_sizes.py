"""A program at its bounds has to give what the same program gives when written for the sizes."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.passes.normalise.pad_dynamic_sizes import pad_dynamic_sizes
from jax_kiln.hlo.formats.reading import read_module
from jax_kiln.hlo.verifier import verify
from jax_kiln.runtime.loading import direct
from jax_kiln.support.errors import Unimplemented
from jax_kiln.support.options import Options
from tests.helpers import (
    ADD,
    check_unchanged,
    compile_module,
    opcodes,
    parse,
    reference,
    running_target,
)
from tests.oracle import assert_same

BOUNDS = {"n": 6, "m": 4}


def draw(rng, spelling, sizes):
    """`n3` is f32[n,3], and `#n` is s32[n]. Small whole numbers add up exactly in any order."""
    dtype = np.int32 if spelling.startswith("#") else np.float32
    dims = [int(sizes.get(each, each)) for each in spelling.lstrip("#")]
    return rng.integers(-3, 8, dims).astype(dtype)


def padded(x, dims, junk):
    """Junk follows the elements, and the first pass spreads both over the padding."""
    whole = np.full(dims, junk if x.dtype.kind == "f" else 1, x.dtype)
    whole.flat[: x.size] = x.flat
    return whole


def lowered(function, args):
    text = jax.jit(function, keep_unused=True).lower(*args).as_text()
    return read_module(text.encode(), "mlir")


def dynamic_module(function, spellings):
    at_bounds = [draw(np.random.default_rng(0), each, BOUNDS) for each in spellings]
    module = lowered(function, at_bounds)
    for number, spelling in enumerate(spellings):
        if dims := tuple(n for n, each in enumerate(spelling.lstrip("#")) if each in BOUNDS):
            module.dynamic_parameters[number] = dims
    results = enumerate(module.entry.root.shape.leaves())
    module.dynamic_results = {n: tuple(range(x.rank)) for n, x in results if x.rank}
    return module


def unpadded(module, outputs):
    count = len(outputs) - len(module.dynamic_results)
    sizes = dict(zip(sorted(module.dynamic_results), outputs[count:], strict=True))
    shapes = (sizes.get(n, x.shape) for n, x in enumerate(outputs[:count]))
    return [
        np.ravel(x)[: math.prod(dims)].reshape(dims)
        for x, dims in zip(outputs, shapes, strict=False)
    ]


def check(function, spellings, least=0):
    spellings, rng = spellings.split(), np.random.default_rng(1)
    module, for_evaluator = (dynamic_module(function, spellings) for _ in range(2))
    bounds = [x.dims for x in module.entry.parameters]
    assert pad_dynamic_sizes(for_evaluator)
    verify(for_evaluator)
    run = direct.Runner(compile_module(module, running_target(), Options(verify=True)))
    cases = [(least, 3), (max(least, 1), 1), (4, 2), (5, 3), (6, 4), (5, 0 if not least else 2)]
    for (n, m), junk in zip(cases, itertools.cycle([np.nan, 99, -99])):
        args = [draw(rng, each, {"n": n, "m": m}) for each in spellings]
        expected = reference(lowered(function, args), args)
        given = [padded(x, dims, junk) for x, dims in zip(args, bounds, strict=True)]
        given += [np.int32(args[number].shape) for number in sorted(module.dynamic_parameters)]
        for outputs in (reference(for_evaluator, given), run(given)):
            assert_same([x + 0 for x in unpadded(module, outputs)], [x + 0 for x in expected])


def convolve(x, kernel, stride=1, padding=(0, 0), **more):
    return lax.conv_general_dilated(x, kernel, [stride], [padding], **more)


def rows(x, places):
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(x, places[:, None], numbers, (1, x.shape[1]), mode="promise_in_bounds")


def cells(x, places):
    numbers = lax.GatherDimensionNumbers((), (0, 1), (0, 1))
    return lax.gather(x, places, numbers, (1, 1), mode="promise_in_bounds")


def add_rows(x, places, updates):
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return lax.scatter_add(x, places[:, None], updates, numbers, mode="promise_in_bounds")


def add_cells(x, places, updates):
    numbers = lax.ScatterDimensionNumbers((), (0, 1), (0, 1))
    return lax.scatter_add(x, places, updates, numbers, mode="promise_in_bounds")


def window(x, start, length):
    return lax.dynamic_slice_p.bind(x, start, slice_sizes=(length,))


def update(x, new, *starts):
    return lax.dynamic_update_slice_p.bind(x, new, *starts)


def doubled_until_large(x):
    return lax.while_loop(
        lambda y: (jnp.abs(y).sum() > 0) & (y.max() < 50), lambda y: abs(y) * 2, x
    )


def becomes_dynamic(x):
    """The second array gets its size only from the first trip, and the third from the second."""
    start = x, jnp.zeros(x.shape), jnp.zeros(x.shape)
    return lax.fori_loop(0, 3, lambda _, s: (s[0], s[0] + 1, s[1] * 2), start)[2].sum()


def nested_control_flow(x, y):
    def step(n, total):
        return total + lax.cond(n % 2 == 0, lambda: (x @ y).sum(), lambda: x.sum() - y.sum())

    return lax.fori_loop(0, 3, step, 0.0), lax.cond(x.sum() > 9, lambda: x * 2, lambda: -x)


CASES = {
    "elementwise": (lambda x, y: jnp.where(x > y, x * 2, y.astype(int) // 2), "nm nm"),
    "broadcast": (lambda x, y: x[:, None] * y[None, :] + x[:, None], "n m"),
    "bitcast": (lambda x: lax.bitcast_convert_type(x, jnp.int16), "n"),
    "barrier": (lambda x: lax.optimization_barrier((x, x.T))[1].sum(1), "nm"),
    "sums": (lambda x: (x.sum(), x.sum(0), x.sum(1), (x > 0).all(), (x > 8).any(0)), "nm"),
    "product": (lambda x: x.prod(), "n"),
    "initial value": (lambda x: lax.reduce(x, 10.0, lax.add, [0]), "n"),
    "extremes": (lambda x, y: (x.max(1), x.min(), y.max(), x.argmax(0), x.argmin(1)), "nm #n", 1),
    "dot": (lambda x, y: (x @ y, y.T @ y, x.T @ x), "nm m3"),
    "batched dot": (lambda x, y: jnp.einsum("bik,kbj->bji", x, y), "n2m mn3"),
    "transpose and reverse": (lambda x: lax.rev(x, (0, 1, 2)).transpose(2, 0, 1), "n2m"),
    "slices": (
        lambda x: (x[1:], lax.slice(x, [1, 0], x.shape, [2, 1]), x[0], x[:2].sum()),
        "n3",
        2,
    ),
    "pad": (lambda x: lax.pad(x, 7.0, [(2, 1, 1), (0, 0, 0)]), "nm"),
    "crop": (lambda x: lax.pad(x, 7.0, [(-1, -1, 0)]), "n", 2),
    "concatenate": (lambda x, y, z: jnp.concatenate([x, z, y, x]), "n2 m2 32"),
    "concatenate across": (lambda x, y: jnp.concatenate([x, y], 1), "n2 n3"),
    "flatten": (
        lambda x: (lax.collapse(x, 0, 3), lax.collapse(x, 0, 2), lax.collapse(x, 1, 3)),
        "n2m",
    ),
    "split": (lambda x: x.T.reshape(-1).reshape(-1, 2), "n4", 1),
    "dynamic slice": (lambda x, n: (window(x, n, 1), window(x, n, 2)), "n #", 2),
    "static update": (update, "n 2 #", 2),
    "dynamic update": (update, "n3 m2 # #", 4),
    "update of a static array": (update, "7 n #"),
    "gather rows": (rows, "nm #n", 1),
    "gather cells": (cells, "nm #n2", 1),
    "gather in a batch": (jax.vmap(cells), "n33 #nm2", 1),
    "scatter rows": (add_rows, "nm #n nm"),
    "scatter cells": (add_cells, "nm #n2 n"),
    "histogram": (lambda at, w: jnp.zeros(5).at[at].add(w), "#n n"),
    "sort": (lambda x: (jnp.sort(x, 0), jnp.sort(x, 1), jnp.argsort(x, 0)), "nm"),
    "sort by two keys": (lambda x, y, z: lax.sort((x, y, z), num_keys=2), "#n n n"),
    "top k": (lambda x, y: (*lax.top_k(x, 2), *lax.top_k(y, 2)), "mn #n", 2),
    "pooling": (
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 1), (2, 1), [(1, 0), (0, 0)]),
        "nm",
    ),
    "cumulative sum": (lambda x: lax.reduce_window(x, 0.0, lax.add, (6,), (1,), [(5, 0)]), "n", 1),
    "pooling's gradient": (
        jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID").sum()),
        "n4",
        1,
    ),
    "convolution of a batch": (convolve, "n25 m23"),
    "convolution over features": (convolve, "2n5 3n3"),
    "convolution over space": (
        lambda x, y: convolve(x, y, 2, (2, 1), lhs_dilation=[2]),
        "22n 323",
        1,
    ),
    "grouped convolution": (lambda x, y: convolve(x, y, feature_group_count=2), "m4n 222", 2),
    "while": (doubled_until_large, "n", 1),
    "a state that becomes dynamic": (becomes_dynamic, "n"),
    "nested control flow": (nested_control_flow, "nm m"),
    "one function at several sizes": (lambda *xs: list(map(jax.jit(jnp.sum), xs)), "n 6 m"),
}


@pytest.mark.parametrize("name", CASES)
def test_padding_changes_nothing(name):
    check(*CASES[name])


def run_text(entry, *args):
    module = parse(entry, ADD)
    binary = compile_module(module, running_target(), Options(verify=True))
    return unpadded(module, direct.run(binary, args))


def test_a_reshape_makes_dynamic_the_dimension_that_it_declares():
    entry = """x = f32[12] parameter(0)
        n = s32[] parameter(1)
        some = f32[<=12] set-dimension-size(x, n), dimensions={0}
        ROOT r = f32[3,<=4] reshape(some), inferred_dimension=1"""
    x = np.arange(12, dtype=np.float32)
    assert_same(run_text(entry, x, np.int32(6)), [x[:6].reshape(3, 2)])


def test_a_dynamic_reshape_is_given_its_sizes():
    entry = """x = f32[4,3] parameter(0)
        n = s32[] parameter(1)
        m = s32[] parameter(2)
        some = f32[4,<=3] set-dimension-size(x, n), dimensions={1}
        ROOT r = f32[<=2,<=6] dynamic-reshape(some, n, m)"""
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    assert_same(run_text(entry, x, np.int32(2), np.int32(4)), [x[:, :2].reshape(2, 4)])


@pytest.mark.parametrize(("size", "kept"), [(-5, 0), (99, 4)])
def test_a_size_is_clamped_to_its_bound(size, kept):
    entry = """x = f32[4] parameter(0)
        n = s32[] parameter(1)
        ROOT some = f32[<=4] set-dimension-size(x, n), dimensions={0}"""
    x = np.arange(4, dtype=np.float32)
    assert_same(run_text(entry, x, np.int32(size)), [x[:kept]])


def test_a_size_that_is_its_bound_needs_no_mask():
    entry = """x = f32[4] parameter(0)
        n = s32[] get-dimension-size(x), dimensions={0}
        all = f32[4] set-dimension-size(x, n), dimensions={0}
        zero = f32[] constant(0)
        ROOT r = f32[] reduce(all, zero), dimensions={0}, to_apply=add"""
    assert pad_dynamic_sizes(module := parse(entry, ADD))
    assert opcodes(module.entry) == ["constant", "reduce"]


def test_a_static_program_is_left_alone():
    check_unchanged(pad_dynamic_sizes, "x = f32[4] parameter(0)\nROOT y = f32[4] negate(x)")


def pooling_gradient(x):
    return jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (2,), "VALID").sum())(x)


@pytest.mark.parametrize(
    ("name", "function", "spellings"),
    [
        ("fft", jnp.fft.fft, "n"),
        ("convolution", convolve, "118 11n"),
        ("select-and-scatter", pooling_gradient, "n"),
        ("custom-call lapack_sgetrf_ffi", lambda x: lax.linalg.lu(x)[0], "nn"),
    ],
)
def test_what_is_left_out_is_an_error_that_names_the_op(name, function, spellings):
    with pytest.raises(Unimplemented, match=f"operation {name} with a dynamic size.*, used by "):
        pad_dynamic_sizes(dynamic_module(function, spellings.split()))
