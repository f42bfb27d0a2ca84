import functools

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.layout import Format, Layout

from jax_kiln.codegen.analysis.reducers import commutes
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.gpu.target import gpu_target
from jax_kiln.codegen.passes.fuse.optimize_grids import optimize_grids
from jax_kiln.codegen.passes.fuse.outline_grids import outline_grids
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.pipeline import common_passes
from jax_kiln.hlo.ops.grids import grid_in
from tests.helpers import apply_pass, check_unchanged, module_of, opcodes

X = np.arange(24 * 16, dtype=np.int32).reshape(24, 16)


def reverse(x, out):
    out[...] = x[...] * 3 + 1
    out[...] = out[...][::-1] - x[...]


def optimized_fusion(target):
    module = module_of(pl.pallas_call(reverse, X), X)
    inline_calls(module), outline_grids(module)
    assert apply_pass(
        functools.partial(optimize_grids, target=target, passes_for=common_passes), module
    )
    return next(filter(grid_in, module.entry.instructions))


def test_arithmetic_and_loads_of_inputs_join_the_stores_and_other_loads_stay_in_order():
    body = grid_in(optimized_fusion(cpu_target())).called[0]
    steps = [x.called[0] for x in body.instructions if x.opcode == "fusion"]
    assert [each.root.opcode for each in steps] == ["store", "load", "store"]
    assert {"load", "multiply", "add"} <= set(opcodes(steps[0]))


def test_argmax_in_a_kernel_may_take_any_order_and_finds_the_first_nan():
    def kernel(x, out):
        out[...] = x[...].argmax(1)

    x = np.where(X % 7 == 6, np.nan, X % 5).astype(np.float32)
    call = pl.pallas_call(kernel, X[:, 0])
    np.testing.assert_array_equal(call(x), x.argmax(1))
    inline_calls(module := module_of(call, x)), outline_grids(module)
    optimize_grids(module, cpu_target(), common_passes)
    assert [commutes(y.called[0]) for y in module.instructions() if y.opcode == "reduce"] == [True]


def test_only_a_gpu_gets_a_workspace_for_what_cannot_stay_in_registers():
    assert [x.dims for x in optimized_fusion(cpu_target()).shape.leaves()] == [X.shape]
    sizes = [x.size for x in optimized_fusion(gpu_target("sm_90")).shape.leaves()]
    assert sizes == [X.size, X.size]


def test_refs_take_the_layouts_of_their_arrays():
    by_columns = Format(Layout((1, 0)), jax.device_put(X).sharding)
    for formats in ({"in_shardings": by_columns}, {"out_shardings": by_columns}):
        got = jax.jit(pl.pallas_call(reverse, X), **formats)(X)
        np.testing.assert_array_equal(got, (X * 3 + 1)[::-1] - X)


def test_other_programs_do_not_change():
    run = functools.partial(optimize_grids, target=cpu_target(), passes_for=common_passes)
    check_unchanged(run, "x = f32[4] parameter(0)\nROOT y = f32[4] negate(x)")
