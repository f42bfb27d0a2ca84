import jax
import numpy as np

from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.passes.loops.simplify_loops import simplify_loops
from jax_kiln.codegen.passes.simplify.simplify import simplify
from tests.codegen.plans import planned
from tests.helpers import apply_pass, module_of, opcodes, parse, reference
from tests.oracle import assert_same

STATE = "(s32[], f32[8], f32[8], f32[8])"


def simplified(limit, step=1, work="abs(w)"):
    """A loop that adds abs(w) * ones to x."""
    module = parse(
        f"""x = f32[8] parameter(0)
        w = f32[8] parameter(1)
        two = s32[] constant(2)
        one = f32[] constant(1)
        ones = f32[8] broadcast(one), dimensions={{}}
        start = {STATE} tuple(two, x, w, ones)
        loop = {STATE} while(start), condition=test, body=step
        ROOT r = f32[8] get-tuple-element(loop), index=1""",
        f"""test {{
          s = {STATE} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          n = s32[] constant({limit})
          ROOT more = pred[] compare(i, n), direction=LT
        }}
        step {{
          s = {STATE} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          x = f32[8] get-tuple-element(s), index=1
          w = f32[8] get-tuple-element(s), index=2
          ones = f32[8] get-tuple-element(s), index=3
          one = s32[] constant({step})
          next = s32[] add(i, one)
          size = f32[8] {work}
          sum = f32[8] add(x, size)
          less = f32[8] subtract(sum, ones)
          ROOT r = {STATE} tuple(next, less, w, ones)
        }}""",
    )
    assert apply_pass(lambda each: simplify_loops(each, cpu_target("avx2")), module)
    simplify(module)
    return module.entry


def test_trips_are_counted_invariant_work_moves_out_and_constants_move_in():
    entry = simplified(7)
    (loop,) = (each for each in entry.instructions if each.opcode == "while")
    body = opcodes(loop.called[1])
    assert loop["trips"] == 5
    assert "abs" in opcodes(entry) and "abs" not in body
    assert "broadcast" in body and "broadcast" not in opcodes(entry)


def test_a_loop_of_one_trip_or_none_disappears():
    assert "while" not in opcodes(simplified(3))
    assert opcodes(simplified(2)) == []


def test_other_steps_are_not_counted_and_work_on_the_state_stays_inside():
    entry = simplified(7, step=2, work="abs(x)")
    (loop,) = (each for each in entry.instructions if each.opcode == "while")
    assert "trips" not in loop.attrs and "abs" in opcodes(loop.called[1])


def test_a_fixed_column_is_not_stored_beside_the_rows_that_a_loop_looks_up():
    def work(x, rows):
        return jax.lax.fori_loop(0, 3, lambda _, x: x.at[rows, 0].add(x[rows, 1]), x)

    args = np.arange(20, dtype=np.float32).reshape(10, 2), np.arange(300, dtype=np.int32) % 23 - 11
    module, _ = planned(work, *args)
    assert all(x.shape.size <= 300 for x in module.host_instructions() if x.shape.is_array)
    assert_same([jax.jit(work)(*args)], reference(module_of(work, *args), args))
