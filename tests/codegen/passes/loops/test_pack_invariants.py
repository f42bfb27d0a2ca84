import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.hlo.formats.reading import read_module
from jax_kiln.support.options import Options
from tests.codegen.plans import planned, shaped
from tests.helpers import check_against_reference, compile_module, module_of


def recurrence(steps, rows, is_updated=False, columns=128):
    def step(_, state):
        x, w = state
        with jax.default_matmul_precision("highest"):
            return jnp.tanh(jnp.tanh(x @ w) @ w.T)[::-1], w * 0.5 if is_updated else w

    rng = np.random.default_rng(0)
    args = [rng.normal(0, 0.04, dims).astype(np.float32) for dims in ((rows, 64), (64, columns))]
    lowered = jax.jit(lambda *state: jax.lax.fori_loop(0, steps, step, state)[0]).lower(*args)
    return read_module(lowered.as_text().encode(), "mlir"), args


def panels_in_state(module):
    compile_module(module, cpu_target("avx2"), Options())
    (loop,) = (x for x in module.entry.instructions if x.opcode == "while")
    return sorted(x.dims for x in loop.shape.leaves() if x.rank == 3)


def test_a_matrix_is_packed_before_the_loop_for_each_way_that_it_is_read():
    assert panels_in_state(recurrence(9, 7)[0]) == [(4, 128, 16), (8, 64, 16)]
    check_against_reference(*recurrence(9, 7), rtol=1e-5)


@pytest.mark.parametrize("case", [(3, 7), (9, 200), (9, 7, True)])
def test_not_for_few_steps_or_many_rows_or_a_matrix_that_changes(case):
    assert panels_in_state(recurrence(*case)[0]) == []


@pytest.mark.parametrize("columns", [12, 24, 100])
def test_a_matrix_that_panels_do_not_divide(columns):
    check_against_reference(*recurrence(9, 8, columns=columns), rtol=1e-5)


def test_a_transposed_matrix_is_padded_to_whole_vectors_before_the_loop():
    def steps(x, w):
        return jax.lax.fori_loop(0, 9, lambda _, x: jnp.tanh(x @ w.T), x)

    module = module_of(steps, np.zeros((5, 204), np.float32), np.zeros((204, 204), np.float32))
    compile_module(module, cpu_target("avx2"), Options())
    (loop,) = (x for x in module.entry.instructions if x.opcode == "while")
    assert (204, 208) in [x.dims for x in loop.shape.leaves()]


@pytest.mark.parametrize(
    ("dims", "step", "stored"),
    [
        ((300, 11), lambda x, w: (x @ w) @ x, (11, 300)),
        ((300, 30), lambda x, w: (x * (x * w).sum(1, keepdims=True)).sum(0), (30, 300)),
        ((300, 11), lambda x, w: (x @ w) @ x + x[w[0] % 300], (300, 11)),
        ((900, 200), lambda x, w: (x @ w) @ x, (900, 200)),
        ((30, 30), lambda x, w: x @ w, (30, 30)),
    ],
)
def test_a_tall_matrix_that_is_only_summed_is_transposed_before_the_loop(dims, step, stored):
    def descend(x, w):
        return jax.lax.fori_loop(0, 9, lambda _, w: step(x, w), w)

    args = shaped("int32", *dims), shaped("int32", dims[1])
    module, _ = planned(descend, *args)
    (loop,) = (x for x in module.instructions() if x.opcode == "while")
    kernels = (x for x in loop.called[1].instructions if x.opcode == "fusion")
    assert {y.dims for x in kernels for y in x.operands if y.shape.rank == 2} == {stored}
    check_against_reference(module_of(descend, *args))
