import jax
import jax.numpy as jnp
import pytest

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.kernel.values import Quotient, only
from tests import helpers
from tests.codegen.passes.pipelines import copies_in, loop_over, optimized, ready_for
from tests.codegen.plans import plans_of


def test_arrays_with_short_rows_are_stored_with_a_long_dimension_innermost():
    loop = loop_over("f32[64,3]", "new_a = f32[64,3] add(a, b)\n new_b = f32[64,3] abs(a)")
    assert str(loop.shape) == "(s32[], f32[64,3]{0,1}, f32[64,3]{0,1})"


def test_arrays_with_long_rows_stay_row_major():
    loop = loop_over("f32[64,8]", "new_a = f32[64,8] add(a, b)\n new_b = f32[64,8] abs(a)")
    assert str(loop.shape) == "(s32[], f32[64,8], f32[64,8])"


@pytest.mark.parametrize("side, has_planes", [(2, True), (5, False)])
def test_products_of_tiny_matrices_are_stored_in_planes_unless_rows_fill_vectors(side, has_planes):
    matrices = jax.ShapeDtypeStruct((4096, side, side), "float32")
    module = helpers.module_of(lambda x: jax.lax.optimization_barrier(x @ x) @ x, matrices)
    helpers.optimized(module, cpu_target("avx2"))
    assert any(x.shape.layout for x in module.entry.instructions) == has_planes


def test_a_kernel_writes_the_layout_that_is_asked_for_without_a_copy():
    names, module, _ = optimized("x = f32[4,9] parameter(0)\n ROOT y = f32[4,9]{0,1} abs(x)")
    assert (names, str(module.entry.root.shape)) == (["abs"], "f32[4,9]{0,1}")


def test_a_parameter_is_copied_only_if_a_custom_call_wants_it_laid_out_otherwise():
    for dims, copies in (("4,9", 1), ("1,9", 0)):
        entry = f"""x = f32[{dims}] parameter(0)
          ROOT y = f32[] custom-call(x), custom_call_target="f",
            operand_layout_constraints={{f32[{dims}]{{0,1}}}}"""
        module, assign_layouts = ready_for("assign_layouts", entry)
        assign_layouts(module)
        assert copies_in(module.entry) == copies


def test_calls_that_only_read_a_matrix_share_its_copy():
    def solve(factor, x):
        return jax.scipy.linalg.cho_solve((factor, True), x)

    factor, x = jnp.tri(300) + 300 * jnp.eye(300), jnp.ones(300)
    compiled = jax.jit(solve).lower(factor, x).compile()
    assert compiled.as_text().count("f32[300,300]{0,1} fusion") == 1
    assert jnp.allclose(factor @ (factor.T @ compiled(factor, x)), x)


def test_a_solves_chunks_are_stored_side_by_side_so_that_its_users_need_no_gathers():
    def solve(factor, x):
        return jax.scipy.linalg.solve_triangular(factor, x, lower=True) * x

    factor = jnp.tri(100) + 100 * jnp.eye(100)
    x = jnp.arange(1, 1e4 + 1).reshape(100, 100)
    module = helpers.lowered_for_cpu(solve, factor, x)
    *_, user = plans_of(module, "avx2")
    assert "eliminate" in {y.opcode for y in module.instructions()}
    assert not only(Quotient, user.program.values())
    assert jnp.allclose(factor @ (jax.jit(solve)(factor, x) / x), x)
