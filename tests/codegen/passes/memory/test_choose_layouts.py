from tests.codegen.passes.pipelines import ready_for
from tests.helpers import apply_pass

TRANSPOSED = "x = f32[64,80] parameter(0)\n ROOT y = f32[80,64] transpose(x), dimensions={1,0}"


def chosen(entry, parameters=(), results=()):
    module, choose_layouts = ready_for("choose_layouts", entry)
    module.free_parameter_layouts, module.free_result_layouts = set(parameters), set(results)
    assert apply_pass(choose_layouts, module) == bool(parameters or results)
    return module.parameter_layouts, module.result_layouts


def test_a_free_layout_makes_a_transpose_a_plain_copy():
    assert chosen(TRANSPOSED, parameters=[0]) == ({0: (0, 1)}, {})
    assert chosen(TRANSPOSED, results=[0]) == ({}, {0: (0, 1)})


def test_row_major_stays_where_nothing_is_gained():
    entry = "x = f32[64,80] parameter(0)\n ROOT y = f32[64,80] abs(x)"
    assert chosen(entry, parameters=[0]) == ({0: (1, 0)}, {})


def test_fixed_layouts_stay():
    assert chosen(TRANSPOSED) == ({}, {})
