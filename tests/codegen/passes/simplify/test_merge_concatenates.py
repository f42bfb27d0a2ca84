from jax_kiln.codegen.passes.simplify.merge_concatenates import merge_concatenates
from tests.helpers import check_pass, check_unchanged

PIECES = """a = f32[2,1] parameter(0)
  b = f32[2,2] parameter(1)
  ab = f32[2,3] concatenate(a, b), dimensions={1}
  """


def test_pieces_keep_their_order():
    check_pass(
        merge_concatenates,
        PIECES
        + """bab = f32[2,5] concatenate(b, ab), dimensions={1}
          ROOT r = f32[2,6] concatenate(bab, a), dimensions={1}""",
        """a = f32[2,1] parameter(0)
          b = f32[2,2] parameter(1)
          ROOT r = f32[2,6] concatenate(b, a, b, a), dimensions={1}""",
    )


def test_one_along_another_dimension_stays():
    other = "c = f32[1,3] parameter(2)\n ROOT r = f32[3,3] concatenate(ab, c), dimensions={0}"
    check_unchanged(merge_concatenates, PIECES + other)


def test_doubling_stays_as_it_is_since_merging_it_would_be_exponential():
    check_unchanged(
        merge_concatenates, PIECES + "ROOT r = f32[2,6] concatenate(ab, ab), dimensions={1}"
    )
