from jax_kiln.codegen.passes.normalise.remove_empty_arrays import remove_empty_arrays
from tests.helpers import ADD, check_pass, check_unchanged


def test_reducing_nothing_gives_the_initial_value():
    check_pass(
        remove_empty_arrays,
        before="""x = f32[3,0] parameter(0)
          init = f32[] parameter(1)
          ROOT r = f32[3] reduce(x, init), dimensions={1}, to_apply=add""",
        after="""x = f32[3,0] parameter(0)
          init = f32[] parameter(1)
          ROOT r = f32[3] broadcast(init), dimensions={}""",
        others=ADD,
    )


def test_empty_pieces_are_left_out():
    inputs = "x = f32[2] parameter(0)\n e = f32[0] parameter(1)\n"
    check_pass(
        remove_empty_arrays,
        before=inputs + "ROOT r = f32[4] concatenate(x, e, x), dimensions={0}",
        after=inputs + "ROOT r = f32[4] concatenate(x, x), dimensions={0}",
    )


def test_an_empty_array_that_is_only_passed_on_stays():
    entry = (
        "e = f32[0] parameter(0)\n x = f32[2] parameter(1)\n ROOT r = (f32[0], f32[2]) tuple(e, x)"
    )
    check_unchanged(remove_empty_arrays, entry)
