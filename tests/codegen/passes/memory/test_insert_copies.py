from tests.codegen.passes.pipelines import (
    DONATED,
    UPDATE,
    copies_in,
    loop_over,
    optimized,
    ready_for,
)
from tests.helpers import apply_pass


def test_a_parameter_is_copied_before_an_update_unless_it_is_donated():
    entry = UPDATE.replace("updated", "ROOT updated")
    assert optimized(entry)[0] == ["copy", "dynamic-update-slice"]
    names, module, arena_bytes = optimized(entry, header=DONATED)
    assert (names, module.aliases, arena_bytes) == (["dynamic-update-slice"], {0: 0}, 0)


def test_elementwise_loop_state_is_updated_in_place():
    loop = loop_over("f32[500]", "new_a = f32[500] add(a, b)\n new_b = f32[500] subtract(a, b)")
    assert copies_in(loop.called[1]) == 0


def test_swapping_loop_state_takes_three_copies():
    loop = loop_over("f32[500]", "new_a = f32[500] copy(b)\n new_b = f32[500] copy(a)")
    assert copies_in(loop.called[1]) == 3


def test_each_result_gets_memory_of_its_own():
    entry = """x = f32[8] parameter(0)
      y = f32[8] abs(x)
      ROOT r = (f32[8], f32[8], f32[8]) tuple(x, y, y)"""
    assert sorted(optimized(entry)[0]) == ["abs", "copy", "copy"]


def test_zeros_that_are_needed_twice_are_filled_twice():
    entry = """zero = f32[] constant(0)
      zeros = f32[4096] broadcast(zero), dimensions={}
      ROOT r = (f32[4096], f32[4096]) tuple(zeros, zeros)"""
    assert optimized(entry)[0] == ["broadcast", "broadcast"]


def test_an_update_of_an_array_that_nothing_else_reads_needs_no_copy():
    entry = UPDATE.replace(
        "updated = f32[4096] dynamic-update-slice(x",
        "y = f32[4096] abs(x)\n ROOT updated = f32[4096] dynamic-update-slice(y",
    )
    module, insert_copies = ready_for("insert_copies", entry)
    assert not apply_pass(insert_copies, module)
