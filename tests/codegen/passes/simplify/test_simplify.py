import jax
import numpy as np
import pytest
from jax import lax

from jax_kiln.codegen.passes.normalise.flatten_tuples import flatten_tuples
from jax_kiln.codegen.passes.normalise.inline_calls import inline_calls
from jax_kiln.codegen.passes.simplify.simplify import simplify
from tests.helpers import apply_pass, check_pass, check_unchanged, module_of, opcodes, parse


def with_constant(opcode, number, dtype="f32"):
    return f"""x = {dtype}[4] parameter(0)
      c = {dtype}[] constant({number})
      s = {dtype}[4] broadcast(c), dimensions={{}}
      ROOT r = {dtype}[4] {opcode}(x, s)"""


def test_permutations_compose_in_order():
    check_pass(
        simplify,
        before="""x = f32[2,3,4] parameter(0)
          t = f32[3,2,4] transpose(x), dimensions={1,0,2}
          ROOT r = f32[3,4,2] transpose(t), dimensions={0,2,1}""",
        after="""x = f32[2,3,4] parameter(0)
          ROOT r = f32[3,4,2] transpose(x), dimensions={1,2,0}""",
    )


def test_equal_work_is_done_once_and_unused_work_not_at_all():
    check_pass(
        simplify,
        before="""x = f32[4] parameter(0)
          a = f32[4] negate(x)
          b = f32[4] negate(x)
          dead = f32[4] abs(x)
          ROOT r = f32[4] add(a, b)""",
        after="""x = f32[4] parameter(0)
          a = f32[4] negate(x)
          ROOT r = f32[4] add(a, a)""",
    )


def test_constants_fold_through_broadcasts():
    check_pass(
        simplify,
        before="""c = f32[] constant(3)
          s = f32[500] broadcast(c), dimensions={}
          ROOT r = f32[500] multiply(s, s)""",
        after="""c = f32[] constant(9)
          ROOT s = f32[500] broadcast(c), dimensions={}""",
    )


def test_exact_identities_go():
    check_pass(simplify, with_constant("multiply", 1), "ROOT x = f32[4] parameter(0)")
    check_pass(simplify, with_constant("add", 0, "s32"), "ROOT x = s32[4] parameter(0)")
    check_pass(simplify, with_constant("divide", 4), with_constant("multiply", 0.25))


@pytest.mark.parametrize("opcode, number", [("add", 0), ("multiply", 0), ("divide", 3)])
def test_inexact_identities_stay(opcode, number):
    check_unchanged(simplify, with_constant(opcode, number))


def test_the_two_zeros_are_different_constants():
    check_unchanged(
        simplify,
        """a = f32[] constant(0)
        b = f32[] constant(-0.0)
        ROOT r = (f32[], f32[]) tuple(a, b)""",
    )


@pytest.mark.parametrize("opcode", ["subtract", "divide", "maximum"])
def test_an_op_on_an_array_and_itself_stays(opcode):
    check_unchanged(simplify, f"x = f32[4] parameter(0)\n ROOT r = f32[4] {opcode}(x, x)")


def test_a_round_trip_through_a_narrower_type_stays():
    entry = "x = f32[4] parameter(0)\n y = bf16[4] convert(x)\n ROOT r = f32[4] convert(y)"
    check_unchanged(simplify, entry)


def test_equal_calls_with_side_effects_stay_apart():
    call = 'f32[4] custom-call(x), custom_call_target="f", custom_call_has_side_effect=true'
    entry = f"x = f32[4] parameter(0)\n a = {call}\n b = {call}\n ROOT r = f32[4] add(a, b)"
    assert not simplify(parse(entry))


def test_equal_tuples_stay_apart():
    check_unchanged(
        simplify,
        """x = f32[4] parameter(0)
        a = (f32[4]) tuple(x)
        b = (f32[4]) tuple(x)
        ROOT r = ((f32[4]), (f32[4])) tuple(a, b)""",
    )


STACK = """a = f32[2,3] parameter(0)
  b = f32[1,3] parameter(1)
  c = f32[4,3] parameter(2)
  ab = f32[3,3] concatenate(a, b), dimensions={0}
  abc = f32[7,3] concatenate(ab, c), dimensions={0}
  """
PIECES = STACK[: STACK.index("ab =")]


def test_a_slice_of_concatenations_reads_the_pieces():
    check_pass(
        simplify,
        before=STACK + "ROOT r = f32[2,2] slice(abc), slice={[1:3], [0:3:2]}",
        after=PIECES
        + """p = f32[1,2] slice(a), slice={[1:2], [0:3:2]}
          q = f32[1,2] slice(b), slice={[0:1], [0:3:2]}
          ROOT r = f32[2,2] concatenate(p, q), dimensions={0}""",
    )


def test_a_constant_start_is_clamped_before_it_picks_a_piece():
    check_pass(
        simplify,
        before=STACK
        + """n = s32[] constant(9)
          ROOT r = f32[1,3] dynamic-slice(abc, n, n), dynamic_slice_sizes={1,3}""",
        after=PIECES + "ROOT r = f32[1,3] slice(c), slice={[3:4], [0:3]}",
    )


@pytest.mark.parametrize(("rows", "span"), [(6, "1:7"), (2, "0:3:2")])
def test_a_strided_slice_or_one_of_most_of_a_concatenation_stays(rows, span):
    check_unchanged(
        simplify, STACK + f"ROOT r = f32[{rows},3] slice(abc), slice={{[{span}], [0:3]}}"
    )


@pytest.mark.parametrize(
    ("trips", "factor", "shift", "loops"), [(3, 2, 0, 1), (4, 2, 0, 2), (3, 5, 0, 2), (3, 2, 1, 2)]
)
def test_only_equal_loops_on_equal_state_are_merged(trips, factor, shift, loops):
    def both(x):
        first = lax.fori_loop(0, 3, lambda _, y: y * 2 + 1, x)
        return first, lax.fori_loop(0, trips, lambda _, y: y * factor + 1, x + shift)

    module = module_of(both, np.zeros(4, np.int32))
    apply_pass(lambda m: [run(m) for run in (inline_calls, flatten_tuples, simplify)], module)
    assert opcodes(module.entry).count("while") == loops


def test_equal_branches_are_merged():
    def both(x, y):
        return [lax.cond(z > 0, jax.nn.relu, lax.neg, x) for z in (y, y, x)]

    module = module_of(both, np.int32(0), np.int32(0))
    apply_pass(lambda m: [run(m) for run in (inline_calls, flatten_tuples, simplify)], module)
    assert opcodes(module.entry).count("conditional") == 2
